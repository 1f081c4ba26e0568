"""Gives a rerun edited lines as Python reads the source, so that no file is written."""

import importlib.machinery
import importlib.util
import os
import runpy
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

from amp_regress._script.mailbox import EditedLine

_edits: dict[str, dict[int, str]] = {}


def source_of(file: str) -> bytes | str:
    source = Path(file).read_bytes()
    if (edits := _edits.get(os.path.realpath(file))) is None:
        return source
    lines = importlib.util.decode_source(source).split("\n")
    return "\n".join(edits.get(n, line).rstrip("\n") for n, line in enumerate(lines, 1))


def apply_at_import(lines: Iterable[EditedLine]) -> None:
    for file, number, text in lines:
        _edits.setdefault(os.path.realpath(file), {})[number] = text
    if not _edits:
        return
    loader: Any = importlib.machinery.SourceFileLoader
    get_code, read_script = loader.get_code, vars(runpy)["_get_code_from_file"]

    def get_edited_code(self: Any, name: str) -> Any:
        return _edited_code(self.path) or get_code(self, name)

    def read_edited_script(*arguments: str) -> Any:
        """multiprocessing's children get the main script this way."""
        found, code = read_script(*arguments), _edited_code(arguments[-1])
        return (code or found[0], *found[1:]) if isinstance(found, tuple) else code or found

    loader.get_code, vars(runpy)["_get_code_from_file"] = get_edited_code, read_edited_script


def _edited_code(file: str) -> CodeType | None:
    if os.path.realpath(file) not in _edits:
        return None
    return compile(source_of(file), file, "exec", dont_inherit=True)
