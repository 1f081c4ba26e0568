"""Tells when threads begin, and how they and the process end, and changes none of that."""

import atexit
import contextlib
import functools
import inspect
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from amp_regress._imports import after_import
from amp_regress._script.mailbox import Ending

_OWN_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
# Of subprocess, torchrun and mp.spawn.
_LAUNCHERS_ERRORS = ("CalledProcessError", "ChildFailedError", "ProcessExitedException")
# mp.spawn has its child's traceback in this one, and nowhere else.
_RELAYED_ERROR = "ProcessRaisedException"


class StepsDone(SystemExit):
    """Ends the script after `--steps`. It passes through `except Exception`."""


def ending_of(error: BaseException | None) -> Ending | None:
    """None for a success, and for Ctrl-C."""
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return None
        error = error.__context__ or error  # As in mp.spawn, and in Hydra.
    if error is None or isinstance(error, KeyboardInterrupt | StepsDone):
        return None
    walk = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in walk]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno or 0))
    text = str(error).encode(errors="backslashreplace").decode()
    name = type(error).__name__
    return Ending(name, text, lines, time.time_ns(), _is_launchers(error) or name == _RELAYED_ERROR)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class Endings:
    def __init__(
        self,
        begin_thread: Callable[[], None],
        end_thread: Callable[[BaseException | None], None],
        end_process: Callable[[BaseException | None, bool], None],
        is_told: Callable[[], bool],
    ) -> None:
        self._begin_thread, self._end_thread = begin_thread, end_thread
        self._end_process, self._is_told = end_process, is_told
        self._error: BaseException | None = None
        self._has_ended = False
        self._system_exit = _noticed_exit(functools.partial(setattr, self, "_error"))
        atexit.register(self._at_exit)  # The first to register runs last.
        os.register_at_fork(after_in_child=self._forget)
        wrap(sys, "exit", self._exit)
        wrap(sys, "excepthook", self._show)
        wrap(os, "_exit", self._exit_at_once)
        wrap(os, "execv", self._exec)
        wrap(os, "execve", self._exec)
        wrap(threading.Thread, "_bootstrap_inner", self._run_thread)
        after_import("multiprocessing.process", self._follow_children)

    def _forget(self) -> None:
        self._error, self._has_ended = None, False

    def _end(self, error: BaseException | None, is_abrupt: bool) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._end_process(error, is_abrupt)

    def _at_exit(self) -> None:
        # Python sets this for an exception that nobody caught, whichever hook showed it.
        self._end(self._error or getattr(sys, "last_value", None), False)

    def _exit(self, _: object, *status: object) -> NoReturn:
        raise self._system_exit(*status)

    def _exit_at_once(self, original: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            self._end(SystemExit(status), True)
        finally:
            original(status)

    def _exec(self, original: Callable[..., NoReturn], path: Any, *rest: Any) -> NoReturn:
        if isinstance(path, int) or os.access(path, os.X_OK):  # execvp tries each folder of PATH.
            self._end(None, True)
        original(path, *rest)

    def _run_thread(self, original: Callable[..., None], thread: threading.Thread) -> None:
        run = thread.run

        def followed() -> None:
            del vars(thread)["run"]
            self._begin_thread()
            try:
                run()
            finally:
                self._end_thread(sys.exc_info()[1])

        vars(thread)["run"] = followed
        original(thread)

    def _follow_children(self, module: ModuleType) -> None:
        wrap(module.BaseProcess, "_bootstrap", self._run_child)

    def _run_child(self, original: Callable[..., int], child: Any, *args: Any, **kw: Any) -> int:
        """multiprocessing catches its exception, and turns that into an exit status."""
        run = child.run

        def followed() -> None:
            try:
                run()
            except BaseException as error:
                self._end(error, True)
                raise

        child.run = followed
        return original(child, *args, **kw)

    def _show(
        self, original: Callable[..., None], kind: type, error: BaseException, _: object
    ) -> None:
        """As Python does, without our frames."""
        if _is_launchers(error) and self._is_told():
            return
        entries: list[TracebackType] = []
        entry = error.__traceback__
        while entry is not None:
            file = entry.tb_frame.f_code.co_filename
            if not file.startswith(_OWN_FOLDER) and (entries or not _is_starter(entry)):
                entries.append(entry)
            entry = entry.tb_next
        shown = None
        for entry in reversed(entries):
            shown = TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        original(kind, error.with_traceback(shown), shown)


def _noticed_exit(on_uncaught: Callable[[BaseException], None]) -> type[SystemExit]:
    """No hook hears of an uncaught SystemExit, but the interpreter asks it for its code."""

    def read(error: SystemExit) -> object:
        if (frame := inspect.currentframe()) and frame.f_back is None:
            on_uncaught(error)
        return vars(SystemExit)["code"].__get__(error)

    code = property(read, vars(SystemExit)["code"].__set__)
    members = {"code": code, "__module__": "builtins", "__reduce__": lambda x: (SystemExit, x.args)}
    return type("SystemExit", (SystemExit,), members)


def _is_starter(entry: TracebackType) -> bool:
    """runpy, or the line that started the server from which this process was forked."""
    frame = entry.tb_frame
    return frame.f_code.co_filename == "<frozen runpy>" or "amp_regress_server" in frame.f_globals


def _is_launchers(error: BaseException) -> bool:
    return type(error).__name__ in _LAUNCHERS_ERRORS


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    stand_in.__module__ = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    setattr(owner, name, stand_in)
