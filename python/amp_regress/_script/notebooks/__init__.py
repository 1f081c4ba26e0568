"""`cells` reads an .ipynb, `__main__` runs it as a command, and `magic` checks a cell."""
