"""Lets a Python process that is starting give its work to the server, which has the imports."""

import contextlib
import os
import pickle
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from amp_regress._script.inside.main_program import MainProgram

# One message cannot carry more.
MOST_DESCRIPTORS = 253


@dataclass(frozen=True)
class Handover:
    program: MainProgram
    environment: dict[str, str]
    folder: Path
    descriptors: list[int]


def hand_over(server: Path, program: MainProgram) -> None:
    """Waits, and exits as the server's process did. It returns if that cannot stand in."""
    descriptors = _open_descriptors()
    if set(program.flags) - {"-u", "-B"} or len(descriptors) > MOST_DESCRIPTORS:
        return
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            if (server.parent / "python").read_bytes() != identity_of_python():
                return
            connection.connect(short_address(server))
        except OSError:
            return
        socket.send_fds(connection, [b"."], descriptors)
        connection.sendall(
            pickle.dumps(Handover(program, dict(os.environ), Path.cwd(), descriptors))
        )
        status = int(connection.recv(16) or 1)
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def identity_of_python() -> bytes:
    """The same for `python` and `python3` of one environment."""
    return os.fsencode(f"{sys.prefix} {sys.version}")


def short_address(file: Path) -> str:
    """An address holds 107 characters, which a temporary folder's path may exceed."""
    return f"/proc/self/fd/{os.open(file.parent, os.O_PATH)}/{file.name}"


def _open_descriptors() -> list[int]:
    listed = [int(each.name) for each in Path("/proc/self/fd").iterdir()]
    found = []
    for each in listed:
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            if os.get_inheritable(each):
                found.append(each)
    return found
