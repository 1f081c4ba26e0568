"""The files and the command that a patch may change, as an earlier patch has left them."""

import ast
import linecache
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import libcst as cst

from amp_regress._observe.line_values import Line, LineValues
from amp_regress._observe.source_lines import owner_of, shown_path
from amp_regress._patches.cells import as_python, notebook_of
from amp_regress._patches.patch import BOM, EditedFile, Patch
from amp_regress._patches.program import Program
from amp_regress._patches.source import Edit, Node, Source, edited


class Change(NamedTuple):
    text: str
    """In words, to follow "a patch to"."""
    edits: Sequence[Edit] = ()
    words: tuple[str, ...] | None = None
    setup: str = ""


class Project:
    def __init__(self, program: Program, base: Patch, first: LineValues, last: LineValues) -> None:
        """`first` is from the unchanged run, and `last` from that of `base`."""
        self.program, self.base, self.first, self.last = program, base, first, last
        self.words = base.words or program.words
        self.unreadable: dict[str, str] = {}
        """The files that cannot be edited, each with the reason."""
        self._values = first.values | last.values | dict(reversed(last.at_error))
        self._sources: dict[str, Source | None] = {}

    @property
    def is_command(self) -> bool:
        return self.program.words is not None

    def file(self, path: str) -> EditedFile | None:
        if known := next((each for each in self.base.files if each.path == path), None):
            return known
        try:
            text = Path(path).read_bytes().decode()
        except UnicodeDecodeError:
            self.unreadable[shown_path(path)] = "it is not UTF-8"
            return None
        except OSError:  # A notebook's cell has no file.
            text = "" if self.is_command else "".join(linecache.getlines(path))
            if notebook_of(path):
                text = as_python("".join(linecache.getlines(path)))
        if re.search(r"\r(?!\n)", text):
            self.unreadable[shown_path(path)] = "a line of it ends with a lone carriage return"
            return None
        return EditedFile.unchanged(path, text) if text else None

    def source(self, path: str) -> Source | None:
        if path not in self._sources:
            try:
                file = self.file(path)
                self._sources[path] = Source(file, self._values) if file else None
            except cst.ParserSyntaxError:
                self._sources[path] = None
                self.unreadable[shown_path(path)] = "LibCST cannot parse it"
        return self._sources[path]

    def statement_at(self, line: Line | None) -> tuple[Source, Node] | None:
        source = self.source(line[0]) if line else None
        statement = source.statement_at(line[1]) if source and line else None
        return (source, statement) if source and statement else None

    def sources_with(self, pattern: str) -> list[Source]:
        """Of the user's own. Only these are parsed."""
        ran = sorted({path for path, _ in self.first.functions if owner_of(path) == "user"})
        files = filter(None, map(self.file, dict.fromkeys([*ran, *self.program.files])))
        found = (self.source(each.path) for each in files if re.search(pattern, each.text))
        return [each for each in found if each is not None]

    def can_edit(self, source: Source, node: Node) -> bool:
        """Whether a rerun would run the edit. Of what is imported, only functions take new code."""
        if self.is_command and owner_of(source.file.path) == "user":
            return True
        scope = source.scope_of(node)
        if isinstance(scope, cst.Module):
            return False
        head = next(iter(getattr(scope, "decorators", ())), scope)
        first_line = source.file.path, source.lines_of(head)[0]
        return self.is_command or first_line in self.first.functions

    def with_change(self, change: Change, place: Line | None) -> Patch | None:
        """None if its edits clash, or leave no valid code."""
        files = {each.path: each for each in self.base.files}
        for path in dict.fromkeys(each.path for each in change.edits):
            if (file := self._edited(path, change.edits)) is None:
                return None
            files[path] = file
        return Patch(
            tuple(
                files[path] for path in sorted(files) if files[path].text != files[path].original
            ),
            change.words or self.base.words,
            "\n".join(filter(None, [self.base.setup, change.setup])),
            (*self.base.changes, change.text),
            place,
        )

    def _edited(self, path: str, all_edits: Iterable[Edit]) -> EditedFile | None:
        file, edits = self.file(path), [each for each in all_edits if each.path == path]
        if file is None or not file.is_python:
            return file and edited(file, edits)
        source = self.source(path)
        result = source and edited(file, [*source.imports_for(edits), *edits])
        try:
            return result if result and ast.parse(result.text.removeprefix(BOM)) else None
        except SyntaxError:
            return None
