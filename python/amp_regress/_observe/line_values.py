"""Notes the dtypes of a rerun's variables on each line, so that a patch casts the right ones."""

import contextlib
import linecache
import os
import re
import traceback
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import Module

from amp_regress._core import diagnosis
from amp_regress._observe.source_lines import owner_of
from amp_regress._torch.modules import children_of, is_module_call, own_buffers, own_parameters
from amp_regress._torch.tensors import without_modes

Line = tuple[str, int]

# Such as `x`, `self.bias`, `pair[0]` and `state["step"]`.
_PART = r"""\.\w+|\[(?:["']\w+["']|\d)\]"""
_REFERENCE = re.compile(rf"(?<![\w.])([^\W\d]\w*)((?:{_PART})*)")
# An op has one line of a statement that may have several.
_LINES_AROUND = 3
# A function may get fp32 from one caller, and 16 bits from a later one.
_NOTED_VISITS = (1, 4, 7)


class Value(NamedTuple):
    kind: Literal["tensor", "dtype", "layer", "model"]
    """A model has other modules inside it."""
    dtype: str
    """Such as "bfloat16". A module has that of its weights, if it has any."""

    @property
    def is_narrow(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def is_module(self) -> bool:
        return self.kind in ("layer", "model")


@dataclass
class LineValues:
    values: dict[Line, dict[str, Value]] = field(default_factory=dict)
    """By a reference's text, with double quotes. One that was ever 16-bit there counts as that."""
    callers: dict[Line, Line] = field(default_factory=dict)
    functions: set[tuple[str, int]] = field(default_factory=set)
    """The file and the first line of each that ran."""
    entries: set[Line] = field(default_factory=set)
    """The lines that call a module from outside any other."""
    at_error: list[tuple[Line, dict[str, Value]]] = field(default_factory=list)
    """The frames of the exception that ended the run, innermost first."""
    error: str = ""
    configs: dict[str, bool] = field(default_factory=dict)
    """The configuration files that a command opened, each with whether it only read that."""

    def note_file(self, path: str, flags: int) -> None:
        self.configs[path] = self.configs.get(path, True) and flags & os.O_ACCMODE == os.O_RDONLY

    def note_error(self, error: BaseException) -> None:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        self.error = str(error)
        self.at_error = [
            ((frame.f_code.co_filename, line), _values_in(frame, line))
            for frame, line in frames
            if owner_of(frame.f_code.co_filename) != "hidden"
        ]

    @contextlib.contextmanager
    def noted(self, outermost: CodeType | None = None) -> Iterator[None]:
        """From the ops that a watch sees meanwhile. Frames beyond `outermost` are left out."""
        visits: Counter[Line] = Counter()
        diagnosis.visit_frames(lambda frame: self._note_stack(frame, outermost, visits))
        try:
            yield
        finally:
            diagnosis.visit_frames(None)

    def _note_stack(
        self, innermost: FrameType, outermost: CodeType | None, visits: Counter[Line]
    ) -> None:
        callee: Line | None = None
        entry, is_called = None, False
        for frame, number in traceback.walk_stack(innermost):
            code = frame.f_code
            if code is outermost:
                break
            is_called = is_called or is_module_call(code)
            if (owner := owner_of(code.co_filename)) == "hidden":
                continue
            line = code.co_filename, number
            if callee is None or owner == "user":
                visits[line] += 1
                if visits[line] in _NOTED_VISITS:
                    self._note_frame(frame, line)
            if callee is not None:
                self.callers.setdefault(callee, line)
            # A layer of torch.nn has no line of its own, and so its caller's is the innermost.
            calls_layer = callee is None and self._calls_module(line)
            entry, is_called, callee = line if is_called or calls_layer else entry, False, line
        if entry is not None:
            self.entries.add(entry)

    def _note_frame(self, frame: FrameType, line: Line) -> None:
        self.functions.add((line[0], frame.f_code.co_firstlineno))
        known = self.values.setdefault(line, {})
        for name, value in _values_in(frame, line[1]).items():
            if name not in known or value.is_narrow:
                known[name] = value

    def _calls_module(self, line: Line) -> bool:
        text = linecache.getline(*line)
        return any(x.is_module and f"{name}(" in text for name, x in self.values[line].items())


def _values_in(frame: FrameType, line: int) -> dict[str, Value]:
    """It runs none of the user's code: no property, and no `__getattr__`."""
    local, file = frame.f_locals, frame.f_code.co_filename
    found: dict[str, object] = {} if local is frame.f_globals else dict(local)
    near = range(line - _LINES_AROUND, line + _LINES_AROUND + 1)
    for name, rest in _REFERENCE.findall("".join(linecache.getline(file, n) for n in near)):
        value = found[name] = local.get(name, frame.f_globals.get(name))
        for part in re.findall(_PART, rest.replace("'", '"')):
            name += part
            value = found[name] = _members_of(value, part[0] == "[").get(part.strip('.["]'))
    with without_modes():
        return {name: value for name, each in found.items() if (value := _described(each))}


def _members_of(owner: object, are_items: bool) -> Mapping[str, object]:
    if are_items and type(owner) in (tuple, list):
        return {str(index): each for index, each in enumerate(owner[:10])}  # type: ignore[index]
    if are_items:
        return dict(dict.items(owner)) if _is_a(owner, dict) else {}  # type: ignore[arg-type]
    try:
        own: Mapping[str, object] = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    if _is_a(owner, Module) and "_modules" in own and isinstance(owner, Module):
        tables: list[Any] = [own, own_parameters(owner), own_buffers(owner), children_of(owner)]
        return ChainMap(*(each for each in tables if isinstance(each, dict)))
    return own


def _described(value: object) -> Value | None:
    if not _is_a(value, torch.Tensor, torch.dtype, Module):
        return None
    if isinstance(value, Module):
        if "_modules" not in vars(value):
            return None
        weight = next(value.parameters(), None)
        kind: Literal["model", "layer"] = "model" if children_of(value) else "layer"
        return Value(kind, "" if weight is None else _name_of(weight.dtype))
    if isinstance(value, torch.Tensor):
        return Value("tensor", _name_of(value.dtype))
    return Value("dtype", _name_of(value))


def _is_a(value: object, *kinds: type) -> bool:
    """By type, because isinstance would wake up lazy modules and proxies."""
    return issubclass(type(value), kinds)


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
