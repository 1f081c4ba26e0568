"""A running command, with all the processes that it has started."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from amp_regress._script.processes import keeper

# A launcher that polls its children takes less of a core than this.
_IDLE_SHARE = 0.1
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_SECONDS_MEASURED = 0.25


class ProcessTree:
    """With a `log`, it is cut off from the terminal."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes] | None = None
    ) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            self._keeper = subprocess.Popen(
                [sys.executable, str(Path(keeper.__file__)), str(theirs.fileno()), *command],
                stdin=subprocess.DEVNULL if log else None,
                stdout=log,
                stderr=log,
                # The first run keeps the shell's descriptors, as in `--config <(...)`.
                close_fds=log is not None,
                pass_fds=[theirs.fileno()] if log else (),
                start_new_session=log is not None,
            )
        block = "".join(f"{name}={value}\0" for name, value in environment.items()) + "\0"
        self._connection.sendall(os.fsencode(block))
        self._status: int | None = None
        self._measured = self._busy_at = time.monotonic()
        self._cpu_seconds: dict[int, float] = {}

    @property
    def status(self) -> int | None:
        """Of the command itself, and negative for a signal. None while it runs."""
        if self._status is None and select.select([self._connection], [], [], 0)[0]:
            self._status = int(self._connection.recv(16) or self._keeper.wait())
        return self._status

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return list(psutil.Process(self._keeper.pid).children(recursive=True))
        return []

    def idle_seconds(self, more_pids: Iterable[int]) -> float:
        """For how long none of its processes has computed, as far as calls of this have seen."""
        now = time.monotonic()
        if now - self._measured >= _SECONDS_MEASURED:
            before, self._cpu_seconds = self._cpu_seconds, {}
            is_busy = False
            for pid in {*more_pids, *(each.pid for each in self.processes())}:
                with contextlib.suppress(psutil.Error):
                    each = psutil.Process(pid)
                    used = self._cpu_seconds[each.pid] = sum(each.cpu_times()[:2])
                    share = (used - before.get(each.pid, -1)) / (now - self._measured)
                    is_busy |= share > _IDLE_SHARE or each.status() in _BUSY
            self._measured, self._busy_at = now, now if is_busy else self._busy_at
        return self._measured - self._busy_at

    def kill(self) -> None:
        for each in self.processes():
            with contextlib.suppress(psutil.Error):
                each.kill()

    def send_signal(self, number: int, *, to_all: bool) -> None:
        """To all as a terminal would: a launcher passes it on to the groups that it has made."""
        for each in self.processes()[: None if to_all else 1]:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(each.pid) == os.getpgid(self._keeper.pid):
                    each.send_signal(number)

    def end(self, *, leaves_running: bool = False) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(keeper.LEAVE_RUNNING * leaves_running)
            self._connection.shutdown(socket.SHUT_WR)
        self._keeper.wait()
        self._connection.close()
