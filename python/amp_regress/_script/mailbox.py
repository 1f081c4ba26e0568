"""The folder through which a check and the processes of one run talk. It needs no PyTorch."""

import contextlib
import itertools
import os
import pickle
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from amp_regress._patches.patch import EditedFile

VARIABLE = "AMP_REGRESS_CHECK"
"""Names the mailbox to the command. harness/sandbox/follow.h has what its library does with it."""

Topic = Literal["reports", "endings", "gaps", "stopped", "beginnings", "positions"]
_OTHER_FOLDERS = ("numbers", "recordings", "remote_launchers", "traces", "unfollowed")


@dataclass(frozen=True)
class Plan:
    """What each Python process of a run is to do."""

    profile: str | None
    """Of the GPU to emulate. None stands for the real one."""
    steps: int | None
    allow: list[str]
    record: Path | None = None
    recording: Path | None = None
    is_private: bool = True
    server: Path | None = None
    """The socket of a process that has imported the libraries already."""
    traces_ops: bool = False
    """The first run stores what `diff` needs."""
    has_stages: bool = False
    """A shell may run several programs, and a later one may need an earlier one's files."""
    is_cell: bool = False
    """Of a running notebook, whose earlier cells may have made tensors without a GPU."""
    first_runs: tuple[Path, ...] = ()
    """In a rerun, the first run's mailboxes."""
    trial: bytes | None = None
    """In a rerun, a pickled `Request`, which only a process with PyTorch can read."""
    edited_files: tuple[EditedFile, ...] = ()
    edited_configs: tuple[tuple[str, Path], ...] = ()
    """The real path of each, and its patched copy."""


@dataclass(frozen=True)
class Ending:
    """The exception with which a process or a thread ended."""

    type: str
    text: str
    lines: list[tuple[str, int]]
    """Of its traceback, outermost first."""
    time_ns: int
    is_launchers: bool = False
    """It only says that a child failed."""
    script: str | None = None
    """The file that the process ran, if it had imported PyTorch and so may have meant to train."""


@dataclass(frozen=True)
class Gap:
    """Work that was not watched."""

    text: str
    hides_training: bool
    is_fatal: bool = False
    """It ended the thread, and so is the reason why the command failed."""


@dataclass(frozen=True)
class Position:
    """How far a thread has come. Its times are those of `time.monotonic`."""

    steps: int
    is_training: bool
    place: str
    """Within the step under way, if that is known."""
    began: float
    step_began: float
    time: float


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[Path, tuple[tuple[int, int], Any]] = {}

    def open(self, plan: Plan) -> None:
        """Makes the folder. harness/sandbox/follow.cpp writes to two of those in it."""
        for name in (*get_args(Topic), *_OTHER_FOLDERS):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "site").symlink_to(Path(__file__).parent / "inside/site")
        (self.folder / "plan").write_bytes(pickle.dumps(plan))

    def plan(self) -> Plan:
        plan: Plan = pickle.loads((self.folder / "plan").read_bytes())
        return plan

    def post(self, topic: Topic, name: str, value: object) -> None:
        """It replaces what was posted under that name, and nobody sees half of it."""
        partial = self.folder / f"{os.getpid()}.{threading.get_ident()}.partial"
        # A full disk, or a check that has ended, must not stop the user's training.
        with contextlib.suppress(OSError):
            partial.write_bytes(pickle.dumps(value))
            partial.replace(self.folder / topic / name)

    def read(self, topic: Topic) -> dict[str, Any]:
        """By name. It is cheap to ask again."""
        return {file.name: self._content(file) for file in sorted((self.folder / topic).glob("*"))}

    def take_number(self, kind: str) -> str:
        """A name for a process, which is the same in each run if they start in the same order."""
        for number in itertools.count():
            try:
                (self.folder / "numbers" / (name := f"{kind}_{number}")).mkdir()
            except FileExistsError:
                continue
            return name
        raise AssertionError

    def remote_launchers(self) -> list[str]:
        """The programs with which the command wanted to start work elsewhere, such as ssh."""
        return sorted(each.name for each in (self.folder / "remote_launchers").iterdir())

    def unfollowed(self) -> Iterator[str]:
        """The command lines of processes that loaded PyTorch and never ran our sitecustomize."""
        for file in sorted((self.folder / "unfollowed").iterdir()):
            yield os.fsdecode(file.read_bytes()).replace("\0", " ").strip()

    def _content(self, file: Path) -> Any:
        with file.open("rb") as stream:
            status = os.fstat(stream.fileno())
            version = status.st_ino, status.st_mtime_ns
            if file not in self._read or self._read[file][0] != version:
                self._read[file] = version, pickle.load(stream)
        return self._read[file][1]
