"""`amp_regress check`: checks a command as it is typed.

The modules here run in the check's own process. `inside` runs in the command's Python processes,
`processes` starts and ends those, and `mailbox` carries what they tell each other.
"""
