"""The functions that the preloaded library has for Python."""

import contextlib
import contextvars
import ctypes
import functools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

_is_guarded = contextvars.ContextVar("is_guarded", default=False)


def is_own_server(host: str, port: int) -> bool:
    """Whether a process of the command listens there."""
    return bool(_library().amp_regress_is_own_server(os.fsencode(host), port))


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Connections made inside carry only requests that a guard has let through."""
    _vouch_while_connecting()
    token = _is_guarded.set(True)
    try:
        yield
    finally:
        _is_guarded.reset(token)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _vouch_while_connecting() -> None:
    """The library knows only threads, and the tasks of an event loop share one."""

    def vouching(connect: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(connect)
        def vouch_and_connect(self: socket.socket, address: object) -> Any:
            _library().amp_regress_vouch(_is_guarded.get())
            try:
                return connect(self, address)
            finally:
                _library().amp_regress_vouch(False)

        return vouch_and_connect

    for name in "connect", "connect_ex":
        setattr(socket.socket, name, vouching(getattr(socket.socket, name)))
