"""`amp_regress check`: checks a command as it is typed.

`runs` starts the command with the sandbox preloaded, and with `inside/site/sitecustomize.py` on
PYTHONPATH. Once a process imports PyTorch, `inside.agent` emulates and watches each of its threads,
which post reports to a `mailbox`. `check` has the core pick the most telling, and `coverage` adds
what was not seen. In a rerun each Python hands its work to `processes.server`, which has the
imports.
"""
