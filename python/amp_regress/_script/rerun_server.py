"""A process that has imported the script's libraries once, and forks for each rerun.

Importing PyTorch and Transformers takes longer than most reruns do.
"""

import contextlib
import gc
import importlib
import os
import pickle
import queue
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from amp_regress._rerun.settings import Settings, computing_on
from amp_regress._script.sandbox import Sandbox, join, preload
from amp_regress._script.trial import Request, Result, run_trial

_SLOW_IMPORTS = (
    "accelerate",
    "diffusers",
    "lightning",
    "peft",
    "pytorch_lightning",
    "timm",
    "torch",
    "torchvision",
    "transformers",
    "trl",
)
# These libraries read such variables as they load, so the script has to set them first.
_READ_ON_IMPORT = ("HF_", "TRANSFORMERS_", "TORCH_", "PYTORCH_")
# Once one rank has broken down, the others may wait for it for ever.
_SECONDS_FOR_OTHER_RANKS = 2
_MOST_LANES = 3

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Surroundings:
    """What the process was like before the script began."""

    folder: Path
    environment: Mapping[str, str]
    path: Sequence[str]
    time_ns: int

    @staticmethod
    def now() -> "Surroundings":
        return Surroundings(Path.cwd(), dict(os.environ), list(sys.path), time.time_ns())


@dataclass(frozen=True)
class Job:
    requests: Sequence[Request]
    """One for each rank."""
    hide_newer_than_ns: int | None
    seconds: float
    threads: int | None = None


class DisturbedError(Exception):
    """A rerun in the background raised, which proves nothing until it has run alone."""


def lanes_for(written: Settings, ranks: int) -> int:
    """How many reruns fit side by side, if each takes as much memory as this process has."""
    if not written.gpu.emulated or ranks > 1 or torch.get_num_threads() == 1:
        return 1
    free_kib = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # A control in fp32 may need twice as much.
    return max(1, min(_MOST_LANES, free_kib // peak_kib - 1))


class RerunServer:
    """A context. Whatever its reruns write is gone afterwards. Each lane runs one at a time."""

    def __init__(self, surroundings: Surroundings, written: Settings, lanes: int = 1) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="amp_regress_"))
        self._connections, theirs = zip(*(Pipe() for _ in range(lanes)), strict=True)
        descriptors = [each.fileno() for each in theirs]
        start = (
            f"import sys; sys.path[:] = {list(surroundings.path)!r}; "
            f"from {__name__} import serve; serve({descriptors})"
        )
        self._log = self._scratch / "log"
        with contextlib.ExitStack() as stack, self._log.open("w") as log:
            for each in theirs:
                stack.enter_context(each)
            self._process = subprocess.Popen(
                [sys.executable, "-c", start],
                cwd=surroundings.folder,
                env={**surroundings.environment, **preload()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
            )
        preparation = (self._scratch, _imports_to_share(surroundings), written.packed())
        self._connections[0].send(preparation)
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        for each in self._connections:
            self._idle.put(each)
        self._threads = ThreadPoolExecutor(lanes)
        self._background: list[Future[Any]] = []
        self._cores = torch.get_num_threads()

    def __enter__(self) -> "RerunServer":
        return self

    def __exit__(self, *exception: object) -> None:
        # At that, the server ends its reruns, and then itself. Closing would wake no other thread.
        for connection in self._connections:
            with socket.socket(fileno=os.dup(connection.fileno())) as end:
                end.shutdown(socket.SHUT_RDWR)
        self._threads.shutdown()
        for connection in self._connections:
            connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def in_background(self, work: Callable[..., Answer], *arguments: Any) -> "Future[Answer]":
        """For work that calls `run`."""
        self._background.append(future := self._threads.submit(work, *arguments))
        return future

    def run(self, job: Job) -> list[Result | None]:
        """None for a rank that was left waiting."""
        is_in_background = threading.current_thread() is not threading.main_thread()
        if not is_in_background and all(each.done() for each in self._background):
            return self._run_in_a_lane(job)
        # Threads that wait for a core would slow down every rerun.
        threads = max(1, self._cores // len(self._connections))
        results = self._run_in_a_lane(replace(job, threads=threads))
        if not any(each and each.error for each in results):
            return results
        # Another rerun may have held its port, or taken the memory.
        if is_in_background:
            raise DisturbedError
        wait(self._background)
        return self._run_in_a_lane(job)

    def _run_in_a_lane(self, job: Job) -> list[Result | None]:
        connection = self._idle.get()
        try:
            connection.send(job)
            results: list[Result | None] = connection.recv()
        except (EOFError, OSError):
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            return [Result(error=f"the process for reruns died: {last_line}")]
        finally:
            self._idle.put(connection)
        return results


def _imports_to_share(surroundings: Surroundings) -> list[str]:
    changed = dict(os.environ.items() - surroundings.environment.items())
    if any(name.startswith(_READ_ON_IMPORT) for name in changed):
        return []
    return [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in _SLOW_IMPORTS
        and "-packages/" in str(getattr(module, "__dict__", {}).get("__file__"))
    ]


def serve(descriptors: Sequence[int]) -> None:
    connections = [Connection(each) for each in descriptors]
    scratch, imports, written = connections[0].recv()
    # They have to see the GPU that they saw in the first run.
    with computing_on(Settings.unpacked(written).gpu):
        for name in imports:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    gc.freeze()  # No rerun's garbage collector goes through these, or copies their pages.
    lanes = [os.fork() or _be_lane(each, connections, scratch) for each in connections]
    for connection in connections:
        connection.close()
    for lane in lanes:
        os.waitpid(lane, 0)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _be_lane(connection: Connection, connections: list[Connection], scratch: Path) -> NoReturn:
    try:
        for other in connections:
            if other is not connection:
                other.close()
        with contextlib.suppress(EOFError, OSError):
            while True:
                job = connection.recv()
                folder = Path(tempfile.mkdtemp(dir=scratch))
                try:
                    connection.send(_run_job(job, folder, connection))
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _run_job(job: Job, folder: Path, connection: Connection) -> list[Result | None]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = range(len(job.requests))
    children = [os.fork() or _be_rank(job, rank, folder, port, connection) for rank in ranks]
    results: list[Result | None] = [None for _ in ranks]
    deadline = time.monotonic() + job.seconds
    try:
        while None in results and time.monotonic() < deadline:
            if connection.poll(0.01):
                raise EOFError
            for rank in (rank for rank in ranks if results[rank] is None):
                result = results[rank] = _result_of(children[rank], folder / f"{rank}.result")
                if result is not None and result.trial(job.requests[rank].is_watched).broke_down:
                    deadline = min(deadline, time.monotonic() + _SECONDS_FOR_OTHER_RANKS)
    finally:
        for child in children:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return results if any(results) else [Result(error=f"no end after {job.seconds:.0f} seconds")]


def _result_of(child: int, file: Path) -> Result | None:
    ending = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if file.exists():
        result: Result = pickle.loads(file.read_bytes())
        return result
    if ending is None:
        return None
    last_line = file.with_suffix(".log").read_text(errors="replace").strip().rpartition("\n")[2]
    return Result(error=f"the process ended with status {ending.si_status}: {last_line}")


def _be_rank(job: Job, rank: int, folder: Path, port: int, connection: Connection) -> NoReturn:
    try:
        connection.close()
        os.setpgid(0, 0)
        with (folder / f"{rank}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if "RANK" in os.environ:
            os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
            os.environ.update(
                RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
            )
        if job.threads:
            torch.set_num_threads(job.threads)
        os.environ.update(Sandbox(folder / "sandbox", folder, is_rerun=True).environment())
        join()
        run_trial(job.requests[rank], folder / f"{rank}.result")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
