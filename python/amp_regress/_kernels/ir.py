"""Reads the text of Triton's IR. Its Python binding does not show an operation's attributes."""

import ast
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from amp_regress._errors import UnsupportedError

_VALUE = r"%[\w.$-]+(?:#\d+)?"
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_SYMBOL = re.compile(rf"@({_QUOTED}|[\w.$-]+)")
_LOCATION = re.compile(r" loc\((#loc\d*)\)$")
_STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_ADDRESS_SPACE = re.compile(r"(!tt\.ptr<\w+), [^>]+>")
_TERMINATORS = ("tt.return", "scf.yield", "scf.condition", "cf.br", "cf.cond_br")


class Line(NamedTuple):
    file: str
    number: int


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str
    """Such as "bf16". For a pointer, what it points to."""
    is_pointer: bool


@dataclasses.dataclass(eq=False)
class Op:
    kernel: str
    """How messages name the kernel."""
    name: str
    text: str
    """All after the name, with each string emptied."""
    strings: list[str]
    operands: list[str]
    results: list[str]
    line: Line
    regions: list["Region"] = dataclasses.field(default_factory=list)
    successors: list[tuple[str, list[str]]] = dataclasses.field(default_factory=list)
    is_used: bool = True
    last_uses: list[str] = dataclasses.field(default_factory=list)
    """The values that no later operation needs."""

    @functools.cached_property
    def type(self) -> Type:
        """The last type in its text, which for a cast or a change of shape is the result's."""
        last = self.text.rpartition(" ")[2]
        tensor = re.fullmatch(r"tensor<((?:\d+x)*)(.+)>", last)
        sizes, element = tensor.groups() if tensor else ("", last)
        pointer = re.fullmatch(r"!tt\.ptr<(\w+)>", element)
        shape = tuple(int(size) for size in sizes.split("x")[:-1])
        return Type(shape, pointer[1] if pointer else element, pointer is not None)

    @functools.cached_property
    def keyword(self) -> str:
        """The word after the name, such as a comparison's "slt"."""
        return self.text.split()[0].rstrip(",")

    @functools.cached_property
    def attributes(self) -> dict[str, str]:
        return dict(re.findall(r"(\w+) = (array<[^>]*>|[\w-]+)", self.text))

    @functools.cached_property
    def at_line(self) -> Callable[..., Any]:
        """Calls a function from a frame at the kernel's line, which watches and tracebacks read."""
        return _caller_at(self.line)

    @property
    def is_terminator(self) -> bool:
        return self.name in _TERMINATORS or self.name.endswith(".return")

    def fail(self, kind: Callable[[str], Exception], message: str) -> Exception:
        """Raises from the kernel's line."""

        def throw() -> None:
            raise kind(f"{self.line.file}:{self.line.number}: {self.kernel} {message}")

        error: Exception = self.at_line(throw)
        return error

    def unsupported(self, what: str | None = None) -> Exception:
        return self.fail(
            UnsupportedError,
            f"uses {what or self.name}, which emulate() does not implement. "
            "Use the same computation in other operations, or a real GPU.",
        )


@dataclasses.dataclass
class BasicBlock:
    arguments: list[str]
    ops: list[Op] = dataclasses.field(default_factory=list)


Region = dict[str, BasicBlock]
"""By label. It starts at `ENTRY`."""
ENTRY = "^bb0"


@dataclasses.dataclass
class Kernel:
    body: Region
    parameter_types: list[str]
    functions: dict[str, Region]
    largest_block: int
    """In elements."""
    runs_in_order: bool = False
    """Whether its programs talk to each other, as through a lock or a ticket."""
    written: set[int] = dataclasses.field(default_factory=set)
    """The numbers of the parameters that it may write through."""

    def ops(self) -> Iterator[Op]:
        for region in self.functions.values():
            yield from ops_in(region)


def ops_in(region: Region) -> Iterator[Op]:
    for block in region.values():
        for op in block.ops:
            yield op
            for inner in op.regions:
                yield from ops_in(inner)


def parse(text: str, name: str, start: Line, hidden_folder: str) -> Kernel:
    """An operation from a file in `hidden_folder` gets the line that called it."""
    text = _ADDRESS_SPACE.sub(r"\1>", text)
    reader = _Reader(text, name, start, hidden_folder)
    functions: dict[str, Region] = {}
    entry = ""
    for line in reader.lines:
        if line.startswith("tt.func"):
            symbol = _SYMBOL.search(line)
            assert symbol is not None
            functions[symbol[1]] = reader.region(re.findall(rf"({_VALUE}):", line))[0]
            entry = line if line.startswith("tt.func public") else entry
    public = _SYMBOL.search(entry)
    assert public is not None
    shapes = set(re.findall(r"tensor<([\dx]+)x", text))
    largest = max((math.prod(map(int, shape.split("x"))) for shape in shapes), default=1)
    return Kernel(
        functions[public[1]], re.findall(rf"{_VALUE}: ([^ ,)]+)", entry), functions, largest
    )


class _Reader:
    def __init__(self, text: str, name: str, start: Line, hidden_folder: str) -> None:
        self.lines = (line.strip() for line in text.splitlines() if line.strip())
        self._locations = dict(re.findall(r"^(#loc\d*) = loc(.*)$", text, re.MULTILINE))
        self._name = name
        self._start = start
        self._hidden_folder = hidden_folder

    def region(self, arguments: list[str]) -> tuple[Region, str]:
        """Also returns the line that closes it."""
        region = {ENTRY: (block := BasicBlock(arguments))}
        while not (line := next(self.lines)).startswith("}"):
            if label := re.match(r"\^\w+", line):
                region[label[0]] = block = BasicBlock(re.findall(rf"({_VALUE}):", line))
            else:
                block.ops.append(self._op(line))
        return region, line

    def _op(self, line: str) -> Op:
        statement = _STATEMENT.fullmatch(line)
        assert statement is not None
        results, name, text = statement.groups()
        symbol = _SYMBOL.search(text) if name == "tt.call" else None
        strings = [symbol[1]] if symbol else list(map(_unquoted, re.findall(_QUOTED, text)))
        text = re.sub(_QUOTED, '""', _LOCATION.sub("", text))
        # A loop names its variables as in `%i = %start`.
        variables = re.findall(rf"({_VALUE}) = ", text)
        operands = re.findall(_VALUE, re.sub(rf"{_VALUE} = ", "", text))
        op = Op(self._name, name, text, strings, operands, _result_names(results), self._start)
        for successor in text.split("^")[1:]:
            label = re.split(r"\W", successor)[0]
            op.successors.append((f"^{label}", re.findall(_VALUE, successor)))
        while line.endswith("{"):
            region, line = self.region(variables)
            op.regions.append(region)
        if location := _LOCATION.search(line):
            op.line = next(self._lines_at(location[1]), self._start)
        return op

    def _lines_at(self, location: str) -> Iterator[Line]:
        """Innermost first."""
        for alias, file, number in re.findall(
            rf"(#loc\d*)|({_QUOTED})(?::(\d+))?", self._locations[location]
        ):
            if alias:
                yield from self._lines_at(alias)
            elif number and not _unquoted(file).startswith(self._hidden_folder):
                yield Line(_unquoted(file), int(number))


def _result_names(text: str | None) -> list[str]:
    names = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", text or ""):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names


def _unquoted(text: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else escape[1]

    return re.sub(rb"\\([0-9A-F]{2}|.)", byte, text[1:-1].encode()).decode(errors="replace")


@functools.cache
def _caller_at(line: Line) -> Callable[..., Any]:
    tree = ast.parse("lambda function, *arguments: function(*arguments)", mode="eval")
    position = {"lineno": line.number, "end_lineno": line.number}
    for node in ast.walk(tree):
        vars(node).update(position, col_offset=-1, end_col_offset=-1)
    caller: Callable[..., Any] = eval(compile(tree, line.file, "eval"), {})
    caller.__code__ = caller.__code__.replace(co_name="<kernel>")
    return caller
