"""Runs an op later than its line did, and has it seen at that line and in that module."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from amp_regress._torch.dispatch import running_node


class ModuleFollower(Protocol):
    def enter_module(self, path: str, /) -> None: ...
    def leave_module(self) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: tuple[tuple[ModuleFollower, str], ...] = ()


_thread = _Thread()


def note_module(follower: ModuleFollower, path: str) -> None:
    """`follower` has been told that this module's forward pass begins."""
    _thread.modules += ((follower, path),)


def note_module_end() -> None:
    _thread.modules = _thread.modules[:-1]


class Place(NamedTuple):
    lines: dict[str, int]
    """The innermost running line of each file, from the inside out."""
    modules: tuple[tuple[ModuleFollower, str], ...]


def here() -> Place:
    lines: dict[str, int] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if (file := frame.f_code.co_filename) not in lines:
            lines[file] = frame.f_lineno or 1
        frame = frame.f_back
    return Place(lines, _thread.modules)


@functools.cache
def _caller_at(file: str, line: int) -> Callable[[Callable[[], Any]], Any]:
    code = (lambda function: function()).__code__
    return types.FunctionType(code.replace(co_filename=file, co_firstlineno=line), {})


@contextlib.contextmanager
def _in_modules(place: Place) -> Iterator[None]:
    # In the backward pass, a module is known by the autograd node that is running.
    is_elsewhere = place.modules != _thread.modules and running_node() is None
    paths = {follower: "" for follower, _ in _thread.modules} | dict(place.modules)
    with contextlib.ExitStack() as stack:
        for follower, path in paths.items() if is_elsewhere else ():
            follower.enter_module(path)
            stack.callback(follower.leave_module)
        yield


def run_at(place: Place, function: Callable[[], Any]) -> Any:
    for file, line in place.lines.items():
        function = functools.partial(_caller_at(file, line), function)
    with _in_modules(place):
        return function()
