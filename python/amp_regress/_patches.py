"""Replaces parts of PyTorch for as long as any thread emulates, and for those threads only."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from amp_regress._core import Gpu

Function = TypeVar("Function", bound=Callable[..., Any])


class _Thread(threading.local):
    gpu: Gpu | None = None


_thread = _Thread()
_changes: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


def emulating() -> bool:
    return _thread.gpu is not None


def gpu() -> Gpu:
    assert _thread.gpu is not None
    return _thread.gpu


def meanwhile(change: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Keeps a context open from the first emulation's start to the last one's end."""
    _changes.append(change)


def substitute(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Puts `make(original)` in place of `owner.name`, for all threads.

    `owner` may be the path of an optional package's class, as "module:Class". What is not loaded,
    or not in this version of PyTorch, is left out.
    """

    def change() -> contextlib.AbstractContextManager[None]:
        holder = owner
        if isinstance(owner, str):
            module, _, kind = owner.partition(":")
            holder = getattr(sys.modules.get(module), kind, None)
        if not hasattr(holder, name):
            return contextlib.nullcontext()
        original = getattr(holder, name)
        is_plain_function = isinstance(original, types.FunctionType) and not original.__closure__
        if is_plain_function and isinstance(holder, types.ModuleType):
            return _redirected(original, make)
        return _assigned(holder, name, make(original))

    meanwhile(change)


def wrap(owner: Any, *names: str) -> Callable[[Function], Function]:
    """Sends an emulating thread's calls to the decorated function, with the original first."""

    def register(wrapper: Function) -> Function:
        def make(original: Any) -> Any:
            @functools.wraps(original)
            def choose(*args: Any, **kwargs: Any) -> Any:
                if _thread.gpu is None:
                    return original(*args, **kwargs)
                return wrapper(original, *args, **kwargs)

            return choose

        for name in names:
            substitute(owner, name, make)
        return wrapper

    return register


def replace(owner: Any, **functions: Callable[..., Any]) -> None:
    """Sends an emulating thread's calls of each name to its function."""
    for name, function in functions.items():
        wrap(owner, name)(functools.partial(_without_original, function))


def wrap_class(owner: Any, name: str, construct: Callable[..., Any]) -> None:
    """As `wrap`, for a class: it stays one, to `isinstance`, to subclasses and in annotations."""

    @functools.cache
    def make(original: type) -> type:
        base: Any = type(original)

        class StandIn(base):  # type: ignore[misc]
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                if cls is not stand_in:
                    return super().__call__(*args, **kwargs)
                if _thread.gpu is None:
                    return original(*args, **kwargs)
                return construct(original, *args, **kwargs)

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, original) and (
                    cls is stand_in or cls in type(instance).__mro__
                )

        stand_in: type = StandIn(name, (original,), {"__module__": original.__module__})
        return stand_in

    substitute(owner, name, make)


@contextlib.contextmanager
def applied(emulated: Gpu) -> Iterator[None]:
    global _users
    outer, _thread.gpu = _thread.gpu, emulated
    try:
        with _lock:
            _users += 1
            if _users == 1:
                for change in _changes:
                    _undo.enter_context(change())
        yield
    finally:
        _thread.gpu = outer
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()


def _without_original(function: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextlib.contextmanager
def _assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    inherited = name not in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _forward(*args: Any, _amp_regress_target: Any, **kwargs: Any) -> Any:
    return _amp_regress_target(*args, **kwargs)


@contextlib.contextmanager
def _redirected(function: types.FunctionType, make: Callable[[Any], Any]) -> Iterator[None]:
    """Changes the function and not its name, which reaches those who imported it too."""
    code, defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults
    attributes = function.__dict__
    function.__dict__ = {"__wrapped__": original, **attributes}
    # In this order the function can be called at every moment, by any thread.
    function.__kwdefaults__ = {**(defaults or {}), "_amp_regress_target": make(original)}
    function.__code__ = _forward.__code__
    try:
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults
        function.__dict__ = attributes
