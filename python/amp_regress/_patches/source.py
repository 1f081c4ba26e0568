"""A file as LibCST reads it, and edits of its text that leave all else as it is."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from amp_regress._observe.line_values import Line, Value
from amp_regress._observe.source_lines import shown_path
from amp_regress._patches.patch import BOM, EditedFile, lines_in

Node = cst.CSTNode
Kind = TypeVar("Kind", bound=Node)
Statement = cst.SimpleStatementLine | cst.SimpleStatementSuite

_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)
_IMPORTS = ("torch", "torch._inductor.config", "amp_regress")


class Edit(NamedTuple):
    path: str
    start: int
    end: int
    """Both count the characters of the file's present text."""
    text: str


class _Tree(cst.CSTVisitor):
    def __init__(self, text: str) -> None:
        self.module = cst.parse_module(text.removeprefix(BOM))
        wrapper = MetadataWrapper(self.module, unsafe_skip_copy=True)
        self.ranges = wrapper.resolve(PositionProvider)
        self.nodes: list[Node] = []
        self.parents: dict[Node, Node] = {}
        self.slices: dict[Node, slice] = {}
        """Of `nodes`: each with all that it holds."""
        self._open: list[tuple[Node, int]] = []
        self.module.visit(self)

    def on_visit(self, node: Node) -> bool:
        if self._open:
            self.parents[node] = self._open[-1][0]
        self._open.append((node, len(self.nodes)))
        self.nodes.append(node)
        return not isinstance(node, cst.Name | cst.BaseParenthesizableWhitespace)

    def on_leave(self, original_node: Node) -> None:
        self.slices[original_node] = slice(self._open.pop()[1], len(self.nodes))


_tree_of = functools.lru_cache(maxsize=32)(_Tree)


def name_of(node: Node | None) -> str:
    """The last word of a name or an attribute, or of what a call calls."""
    match node:
        case cst.Call(func=function):
            return "" if isinstance(function, cst.Call) else name_of(function)
        case cst.Name(value=name) | cst.Attribute(attr=cst.Name(value=name)):
            return name
    return ""


def string_in(node: Node | None) -> str | None:
    value = node.evaluated_value if isinstance(node, cst.SimpleString) else None
    return value if isinstance(value, str) else None


def keyword_of(call: cst.Call, name: str) -> cst.BaseExpression | None:
    return next((each.value for each in call.args if name_of(each.keyword) == name), None)


def receiver_of(call: Node | None) -> cst.BaseExpression | None:
    is_method = isinstance(call, cst.Call) and isinstance(call.func, cst.Attribute)
    return call.func.value if is_method else None  # type: ignore[union-attr]


class Source:
    """Lines are numbered as in the original, however the text has been edited since."""

    def __init__(self, file: EditedFile, values: Mapping[Line, Mapping[str, Value]]) -> None:
        self.file, self._tree = file, _tree_of(file.text)
        self.module = self._tree.module
        self.values = {line: each for (path, line), each in values.items() if path == file.path}
        self._starts = [0, *itertools.accumulate(map(len, lines_in(file.text)))]
        self._starts[0] = int(file.text.startswith(BOM))

    def all(self, kind: type[Kind], within: Node | None = None) -> list[Kind]:
        nodes = self._tree.nodes[self._tree.slices[within or self.module]]
        return [each for each in nodes if isinstance(each, kind)]

    def calls(self, *names: str, within: Node | None = None) -> list[cst.Call]:
        return [each for each in self.all(cst.Call, within) if name_of(each) in names]

    def parent(self, node: Node | None) -> Node | None:
        return self._tree.parents.get(node) if node else None

    def lineage(self, node: Node) -> Iterator[Node]:
        """From the node itself out to the module."""
        each: Node | None = node
        while each is not None:
            yield each
            each = self.parent(each)

    def scope_of(self, node: Node) -> cst.FunctionDef | cst.Lambda | cst.Module:
        for inner, outer in itertools.pairwise(self.lineage(node)):
            if isinstance(outer, cst.FunctionDef | cst.Lambda) and inner is outer.body:
                return outer
        return self.module

    def statement_of(self, node: Node) -> Node:
        """The one that stands in a block, and so begins a line."""
        blocks = cst.IndentedBlock | cst.Module
        return next(x for x in self.lineage(node) if isinstance(self.parent(x), blocks))

    def statement_at(self, line: int) -> Node | None:
        """A simple one, or the expression in the head of a compound one."""
        found: Node | None = None
        for node in self._tree.nodes:
            is_head = isinstance(self.parent(node), cst.For | cst.If | cst.While)
            if isinstance(node, Statement) or (is_head and isinstance(node, cst.BaseExpression)):
                found = node if line in self.lines_of(node) else found
        return found

    def lines_of(self, node: Node) -> range:
        place, origins = self._tree.ranges[node], self.file.origins
        last = min(place.end.line, len(origins))
        return range(origins[place.start.line - 1], origins[last - 1] + 1)

    def place_of(self, node: Node) -> str:
        return f"{shown_path(self.file.path)}:{self.lines_of(node)[0]}"

    def span_of(self, node: Node) -> tuple[int, int]:
        """With its parentheses."""
        opening, closing = getattr(node, "lpar", None), getattr(node, "rpar", None)
        is_enclosed = isinstance(opening, Sequence) and isinstance(closing, Sequence) and opening
        first, last = (opening[0], closing[-1]) if is_enclosed else (node, node)  # type: ignore[index]
        start, end = self._tree.ranges[first].start, self._tree.ranges[last].end
        return self._starts[start.line - 1] + start.column, self._starts[end.line - 1] + end.column

    def text_of(self, node: Node) -> str:
        return self.file.text[slice(*self.span_of(node))]

    def values_at(self, node: Node) -> dict[str, Value]:
        """What the variables held in its statement."""
        simple = next((x for x in self.lineage(node) if isinstance(x, Statement)), node)
        found: dict[str, Value] = {}
        for line in self.lines_of(simple):
            found |= {k: x for k, x in self.values.get(line, {}).items() if k not in found}
        return found

    def value_of(self, node: Node) -> Value | None:
        """On a line that had no op, it is what the nearest line of the function saw."""
        if not isinstance(node, cst.Name | cst.Attribute | cst.Subscript):
            return None
        key = self.text_of(node).replace("'", '"')
        if here := self.values_at(node):
            return here.get(key)
        line, scope = self.lines_of(node)[0], self.lines_of(self.scope_of(node))
        seen = (each for each in self.values if each in scope and key in self.values[each])
        nearest = min(seen, key=lambda each: abs(each - line), default=None)
        return None if nearest is None else self.values[nearest][key]

    def replace(self, node: Node, text: str) -> Edit:
        return Edit(self.file.path, *self.span_of(node), text)

    def replace_method(self, call: cst.Call, text: str) -> Edit:
        """All that follows its receiver, as in `.to(dtype)`."""
        assert isinstance(call.func, cst.Attribute)
        place = self._tree.ranges[call].end
        end = self._starts[place.line - 1] + place.column
        return Edit(self.file.path, self.span_of(call.func.attr)[0] - 1, end, text)

    def append(self, node: Node, method: str) -> list[Edit]:
        """Calls a method on its value, as in `.float()`."""
        start, end = self.span_of(node)
        if isinstance(node, _ATOMS) or getattr(node, "lpar", None):
            return [Edit(self.file.path, end, end, method)]
        return [
            Edit(self.file.path, start, start, "("),
            Edit(self.file.path, end, end, ")" + method),
        ]

    def set_keyword(self, call: cst.Call, name: str, text: str) -> Edit:
        if (value := keyword_of(call, name)) is not None:
            return self.replace(value, text)
        if call.args:
            end = self.span_of(call.args[-1].value)[1]
            return Edit(self.file.path, end, end, f", {name}={text}")
        end = self.file.text.index("(", self.span_of(call.func)[1]) + 1
        return Edit(self.file.path, end, end, f"{name}={text}")

    def insert_before(self, node: Node, *lines: str) -> Edit:
        """Ahead of its statement. Among several on one line, it stays on that line."""
        if (small := self._shares_line(node)) is not None:
            start = self.span_of(small)[0]
            return Edit(self.file.path, start, start, "".join(f"{each}; " for each in lines))
        statement = self.statement_of(node)
        start = self._starts[self._tree.ranges[statement].start.line - 1]
        return Edit(self.file.path, start, start, self._block(statement, lines))

    def insert_after(self, node: Node, *lines: str) -> Edit:
        if (small := self._shares_line(node)) is not None:
            end = self.span_of(small)[1]
            return Edit(self.file.path, end, end, "".join(f"; {each}" for each in lines))
        statement = self.statement_of(node)
        end = self._starts[self._tree.ranges[statement].end.line]
        is_open = not self.file.text[:end].endswith("\n")
        text = self.module.default_newline * is_open + self._block(statement, lines)
        return Edit(self.file.path, end, end, text)

    def remove(self, node: Node) -> Edit:
        """Its whole statement."""
        if (small := self._shares_line(node)) is not None:
            return self.replace(small, "pass")
        statement = self.statement_of(node)
        if len(getattr(self.parent(statement), "body", ())) == 1:
            return self.replace(statement, "pass")
        place = self._tree.ranges[statement]
        start, end = self._starts[place.start.line - 1], self._starts[place.end.line]
        return Edit(self.file.path, start, end, "")

    def indent(self, statement: Node) -> list[Edit]:
        """The lines of a string that has several stay as they are."""
        place = self._tree.ranges[statement]
        numbers = set(range(place.start.line, place.end.line + 1))
        for each in self.all(cst.SimpleString, statement) + self.all(
            cst.FormattedString, statement
        ):
            inside = self._tree.ranges[each]
            numbers -= set(range(inside.start.line + 1, inside.end.line + 1))
        starts = (self._starts[number - 1] for number in sorted(numbers))
        return [Edit(self.file.path, x, x, self.module.default_indent) for x in starts]

    def enclose(self, node: Node, head: str) -> list[Edit]:
        """Puts its statement into a block, such as that of a `with`."""
        statement = self.statement_of(node)
        return [self.insert_before(statement, head), *self.indent(statement)]

    def imports_for(self, edits: Iterable[Edit]) -> list[Edit]:
        """Those that the edits need and the file lacks."""
        edits = list(edits)
        added, first = " ".join(each.text for each in edits), min(each.start for each in edits)
        tops = [x for x in self.module.body if self.span_of(x)[1] <= first]
        imports = [x for x in tops if re.match(r"(import|from)\s", self.text_of(x))]
        had = {
            alias.evaluated_name
            for statement in imports
            for each in self.all(cst.Import, statement)
            for alias in each.names
            if alias.asname is None
        }
        had |= {name.partition(".")[0] for name in had}
        lines = [f"import {x}" for x in _IMPORTS if f"{x}." in added and x not in had]
        if not lines:
            return []
        if imports or (tops and self.module.get_docstring() is not None):
            return [self.insert_after(imports[-1] if imports else tops[0], *lines)]
        head = self.module.body[0]
        return [self.insert_before(next(iter(getattr(head, "decorators", ())), head), *lines)]

    def _shares_line(self, node: Node) -> Node | None:
        small = next((x for x in self.lineage(node) if isinstance(x, cst.BaseSmallStatement)), None)
        line = self.parent(small)
        is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
        return None if is_alone else small

    def _block(self, beside: Node, lines: Iterable[str]) -> str:
        start = self._starts[self._tree.ranges[beside].start.line - 1]
        margin, step = self.file.text[start : self.span_of(beside)[0]], self.module.default_indent
        ending = self.module.default_newline
        return "".join(margin + each.replace("\t", step) + ending for each in lines)


def edited(file: EditedFile, edits: Iterable[Edit]) -> EditedFile | None:
    """None if two of the edits overlap. Those at one place keep their order."""
    old_starts = [0, *itertools.accumulate(map(len, lines_in(file.text)))]
    pieces: list[tuple[str, int, bool]] = []  # Each with its offset, and whether it is copied.
    done = 0
    for edit in sorted(dict.fromkeys(edits), key=lambda each: (each.start, each.end)):
        if edit.start < done:
            return None
        pieces += [(file.text[done : edit.start], done, True), (edit.text, edit.start, False)]
        done = edit.end
    pieces = [each for each in (*pieces, (file.text[done:], done, True)) if each[0]]
    new_starts = [0, *itertools.accumulate(len(each[0]) for each in pieces)]
    text = "".join(each[0] for each in pieces)
    origins = []
    for start in [0, *itertools.accumulate(map(len, lines_in(text)))][:-1]:
        number = bisect.bisect_right(new_starts, start) - 1
        _, offset, is_copied = pieces[number]
        old_line = bisect.bisect_right(
            old_starts, offset + (start - new_starts[number]) * is_copied
        )
        origins.append(file.origins[min(old_line, len(file.origins)) - 1])
    return EditedFile(file.path, file.original, text, tuple(origins))
