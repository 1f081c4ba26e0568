"""The parent of a command. It adopts the command's orphans, and ends them when it is told to.

The end of its connection tells it, so nothing is left even if the check itself is killed.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
from typing import NoReturn

import psutil

LEAVE_RUNNING = b"L"
"""Sent to a keeper, whose processes may then outlive it."""
FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
REQUESTS = (signal.SIGUSR1, signal.SIGUSR2)
"""A scheduler sends these to ask for a checkpoint, and they end nothing."""
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_BETWEEN_LOOKS = 0.02


def fork_and_keep(connection: socket.socket) -> None:
    """Returns only in the child. The parent sends a line with the child's exit status."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (child := os.fork()) == 0:
        connection.close()
        return
    try:
        for number in (*FORWARDED, *REQUESTS):
            signal.signal(number, signal.SIG_IGN)
        with contextlib.suppress(OSError):
            while not select.select([connection], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                _report_ended(child, connection)
            if connection.recv(1) == LEAVE_RUNNING:
                os._exit(0)
        _end_descendants()
    finally:
        os._exit(0)


def _report_ended(child: int, connection: socket.socket) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0] != 0:
            if ended[0] == child:
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def _end_descendants() -> None:
    """Parents come first, so that no launcher lives to complain."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for each in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    each.kill()
            os.wait()


def _main(descriptor: str, *command: str) -> NoReturn:
    environment = dict(each.split("=", 1) for each in _read_block(int(descriptor)))
    fork_and_keep(socket.socket(fileno=int(descriptor)))
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"amp_regress: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(126)


def _read_block(descriptor: int) -> list[str]:
    """The command's environment, which would put the keeper into the sandbox if it had it too."""
    block = b""
    while not block.endswith(b"\0\0"):
        block += os.read(descriptor, 1 << 16) or sys.exit()
    return os.fsdecode(block[:-2]).split("\0")


if __name__ == "__main__":
    _main(*sys.argv[1:])
