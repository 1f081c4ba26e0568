"""A patch, as text and as code. This module imports neither PyTorch nor LibCST."""

import ast
import difflib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from amp_regress._patches.cells import notebook_of, with_cell

BOM = "\ufeff"
CONFIGS = (".json", ".toml", ".yaml", ".yml")
_LINES_OF_CONTEXT = 2

# All trees share these, so another library may have left a line number on one.
_SHARED_NODES = (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)


def lines_in(text: str) -> list[str]:
    """With their ends. Unlike `splitlines`, it counts lines as Python and git do."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _as_git_writes(name: str) -> str:
    if name.isprintable() and not re.search(r'["\\]', name):
        return name + "\t" * (" " in name)
    is_plain = re.compile(rb"[\w/.-]").match
    return '"{}"'.format(
        "".join(chr(x) if is_plain(bytes([x])) else f"\\{x:03o}" for x in os.fsencode(name))
    )


@dataclass(frozen=True)
class EditedFile:
    path: str
    original: str
    text: str
    origins: tuple[int, ...] = field(compare=False)
    """For each line of `text`, its number in `original`. A new one shares the next's."""

    @staticmethod
    def unchanged(path: str, text: str) -> "EditedFile":
        return EditedFile(path, text, text, tuple(range(1, len(lines_in(text)) + 1)))

    @property
    def is_python(self) -> bool:
        return not self.path.endswith((*CONFIGS, ".sh"))

    @property
    def first_change(self) -> int:
        pairs = zip(lines_in(self.original), lines_in(self.text), strict=False)
        return next((n for n, (old, new) in enumerate(pairs, 1) if old != new), self.origins[-1])

    def tree(self) -> ast.Module:
        """With the original's line numbers, by which findings are compared and allowed."""
        tree = ast.parse(self.text.removeprefix(BOM), self.path)
        for node in ast.walk(tree):
            place = vars(node)
            if not isinstance(node, _SHARED_NODES) and place.get("end_lineno") is not None:
                place["lineno"] = self.origins[place["lineno"] - 1]
                place["end_lineno"] = self.origins[place["end_lineno"] - 1]
                if place["lineno"] == place["end_lineno"]:
                    place["col_offset"] = min(place["col_offset"], place["end_col_offset"])
        return tree

    def diff(self) -> str:
        """A user's file is named from the working folder, and a library's from its package."""
        path, texts = self.path, (self.original, self.text)
        if (notebook := notebook_of(path)) and (whole := with_cell(path, self.text)):
            path, texts = str(notebook), whole
        *is_installed, inside = re.split("/(?:site|dist)-packages/", path)
        name = inside if is_installed else os.path.relpath(Path(path).resolve())
        old, new = map(lines_in, texts)
        before, after = (_as_git_writes(f"{side}/{name}") for side in "ab")
        lines = difflib.unified_diff(old, new, before, after, n=_LINES_OF_CONTEXT)
        ending = "\n\\ No newline at end of file\n"
        return "".join(line if line.endswith("\n") else line + ending for line in lines)


@dataclass(frozen=True)
class Patch:
    files: tuple[EditedFile, ...] = ()
    words: tuple[str, ...] | None = None
    """The command's, if they change."""
    setup: str = ""
    """Lines to run on a step function's `model` and other variables, ahead of its first step."""
    changes: tuple[str, ...] = field(default=(), compare=False)
    """Each in words, to follow "a patch to"."""
    last_place: tuple[str, int] | None = field(default=None, compare=False)

    def diff(self) -> str:
        return "".join(each.diff() for each in self.files)
