"""While the command runs, a signal for the check is one for the command."""

import contextlib
import os
import signal
from typing import Any

from amp_regress._script.processes.keeper import FORWARDED, REQUESTS
from amp_regress._script.processes.tree import ProcessTree

# Many scripts save at the first Ctrl-C, and exit at the second.
_MOST_IGNORED = 2


class Interrupts:
    """A context."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree, self._count = tree, 0
        self._handlers: dict[int, Any] = {}

    @property
    def came(self) -> bool:
        return self._count > 0

    def __enter__(self) -> "Interrupts":
        for number in (*FORWARDED, *REQUESTS):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                self._handlers[number] = signal.signal(number, self._forward)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def end_what_ignores_them(self) -> None:
        if self._count > _MOST_IGNORED:
            self._tree.kill()

    def _forward(self, number: int, _: object) -> None:
        self._count += number in FORWARDED
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_the_foreground():
            self._tree.send_signal(number, to_all=number in FORWARDED)


def _is_in_the_foreground() -> bool:
    """Then the terminal has sent its signal to the command as well."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
