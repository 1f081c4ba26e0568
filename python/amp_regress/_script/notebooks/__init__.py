"""`__main__` runs an .ipynb as a command, and `magic` checks a cell of a running notebook."""
