"""A process that has imported a command's libraries once, and forks for each Python of a rerun.

Importing PyTorch and Transformers takes longer than most reruns do.
"""

import contextlib
import fcntl
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from amp_regress._script.inside import startup
from amp_regress._script.processes.handover import (
    MOST_DESCRIPTORS,
    Handover,
    identity_of_python,
    short_address,
)
from amp_regress._script.processes.keeper import fork_and_keep
from amp_regress._script.processes.tree import ProcessTree
from amp_regress._script.sandbox.tree import OPENMP_MARK, SHARED_MEMORY

_ABOVE_THE_COMMANDS_DESCRIPTORS = 512


class Server:
    """A context. If it does not start, each process imports for itself."""

    def __init__(
        self,
        folder: Path,
        python: str,
        environment: Mapping[str, str],
        imports: Sequence[str],
        profile: str | None,
    ) -> None:
        folder.mkdir()
        self.address = folder / "socket"
        (folder / "imports").write_bytes(pickle.dumps((imports, profile)))
        package = str(Path(__file__).parents[3])
        start = (
            f"import sys; sys.path[0] = {package!r}; import {__name__} as amp_regress_server; "
            "del sys.path[0]; amp_regress_server.serve(sys.argv[1])"
        )
        with (folder / "log").open("wb") as log:
            self._tree = ProcessTree([python, "-c", start, str(self.address)], environment, log)

    @property
    def is_starting(self) -> bool:
        return not self.address.exists() and self._tree.status is None

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self._tree.end()


def serve(address: str) -> None:
    """It returns in each of the command's processes, when that has run."""
    _import(*pickle.loads(Path(address).with_name("imports").read_bytes()))
    Path(address).with_name("python").write_bytes(identity_of_python())
    _unregister_openmp()
    gc.freeze()  # No rerun's garbage collector goes through these, or copies their pages.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(short_address(Path(address).with_suffix(".new")))
        listener.listen()
        Path(address).with_suffix(".new").rename(address)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    descriptors = socket.recv_fds(connection, 1, MOST_DESCRIPTORS)[1]
    with connection.makefile("rb") as stream:
        handover: Handover = pickle.load(stream)
    _unregister_openmp()
    fork_and_keep(connection)
    _become(handover, descriptors)
    _unregister_openmp()
    startup.follow()
    handover.program.run()


def _import(imports: Sequence[str], profile: str | None) -> None:
    """The libraries have to see the GPU that they saw in the first run."""
    import amp_regress

    amp_regress.emulate  # noqa: B018  It loads the compiled parts.
    from amp_regress._script.inside.run import computing_as, gpu_of

    with computing_as(gpu_of(profile)):
        for name in (f"{startup.__package__}.agent", *imports):
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def _unregister_openmp() -> None:
    """LLVM's OpenMP makes this file in each process, and one that is killed would leave it."""
    for file in SHARED_MEMORY.glob(f"{OPENMP_MARK}{os.getpid()}_*"):
        file.unlink(missing_ok=True)


def _become(handover: Handover, descriptors: list[int]) -> None:
    spare = [fcntl.fcntl(x, fcntl.F_DUPFD, _ABOVE_THE_COMMANDS_DESCRIPTORS) for x in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(spare, handover.descriptors, strict=True):
        os.dup2(each, number)
        os.close(each)
    os.environ.clear()
    os.environ.update(handover.environment)
    os.chdir(handover.folder)
    sys.path_importer_cache.clear()
    if (numpy := sys.modules.get("numpy")) is not None:  # Each process would draw the same.
        numpy.random.seed()
    sys.modules["torch"].seed()
