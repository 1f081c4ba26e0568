"""Writes the patches that the core wishes for, and lets a rerun run them without writing a file.

`wishes` takes a wish to the module that knows such edits. Those read a `project`'s `source`,
which is LibCST's tree with the dtypes that the last rerun saw on each line, and they replace only
spans of its text. None of them knows whether an edit helps: the core finds that out by rerunning.
"""
