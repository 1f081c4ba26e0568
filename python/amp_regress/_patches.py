"""Replaces parts of PyTorch for as long as any thread emulates, and for those threads only."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from amp_regress._core import Gpu

Function = TypeVar("Function", bound=Callable[..., Any])


class _Thread(threading.local):
    gpu: Gpu | None = None


_thread = _Thread()
_replacements: list[tuple[Any, str, Callable[[Any], Any]]] = []
_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


def emulating() -> bool:
    return _thread.gpu is not None


def gpu() -> Gpu:
    assert _thread.gpu is not None
    return _thread.gpu


def substitute(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Puts `make(original)` in place of `owner.name`, for all threads.

    A name that this version of PyTorch lacks is left out.
    """
    _replacements.append((owner, name, make))


def wrap(owner: Any, *names: str) -> Callable[[Function], Function]:
    """Sends an emulating thread's calls to the decorated function, with the original first."""

    def register(wrapper: Function) -> Function:
        def make(original: Any) -> Any:
            @functools.wraps(original, updated=())
            def choose(*args: Any, **kwargs: Any) -> Any:
                # Also right for a module that imported this name meanwhile, and so keeps it.
                if _thread.gpu is None:
                    return original(*args, **kwargs)
                return wrapper(original, *args, **kwargs)

            return choose

        for name in names:
            substitute(owner, name, make)
        return wrapper

    return register


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Sends an emulating thread's calls to `function`."""
    wrap(owner, name)(lambda _, *args, **kwargs: function(*args, **kwargs))


@contextlib.contextmanager
def applied(emulated: Gpu) -> Iterator[None]:
    global _users
    outer, _thread.gpu = _thread.gpu, emulated
    try:
        with _lock:
            _users += 1
            if _users == 1:
                _apply()
        yield
    finally:
        _thread.gpu = outer
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()


def _apply() -> None:
    for owner, name, make in _replacements:
        if not hasattr(owner, name):
            continue
        original = getattr(owner, name)
        if name in vars(owner):
            _undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            _undo.callback(delattr, owner, name)
        setattr(owner, name, make(original))
