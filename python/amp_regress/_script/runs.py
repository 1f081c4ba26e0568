"""One run of the command, from outside: the first, or a rerun."""

import contextlib
import itertools
import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from amp_regress._script import sandbox
from amp_regress._script.mailbox import VARIABLE, Ending, Gap, Mailbox, Plan
from amp_regress._script.options import Command
from amp_regress._script.processes.tree import ProcessTree
from amp_regress._script.report import Report

SECONDS_BETWEEN_LOOKS = 0.02
# After the command has ended, what rests for this long is a server, and no training.
_SECONDS_AT_REST = 1
# A rank may wait this long for data, before the others' last step is taken for its own.
_SECONDS_AT_REST_IN_TRAINING = 5
_SECONDS_TO_START_PYTHON = 10
_LEAST_SECONDS_TO_STOP = 60


class Workspace:
    """The folder of a check. The ranks of one machine may share it."""

    def __init__(self, folder: Path, name: str = "") -> None:
        self.folder, self.shared = folder, folder / "shared"
        self._names = map(f"{name}{{}}".format, itertools.count())
        self.shared.mkdir(exist_ok=True)

    def new_name(self) -> str:
        return next(self._names)


@dataclass
class Seen:
    """All that the processes of a run have told."""

    reports: list[Report] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    ended_by_us: set[int] = field(default_factory=set)
    """The processes that still ran when the check had seen enough."""
    status: int = 0
    """The command's, and 0 if `--steps` ended it."""

    def __add__(self, other: "Seen") -> "Seen":
        return Seen(
            self.reports + other.reports,
            self.endings + other.endings,
            self.gaps + other.gaps,
            self.ended_by_us | other.ended_by_us,
            self.status or other.status,
        )


class Run:
    """A context. It starts the command once for each of `ranks`, with those variables added."""

    def __init__(
        self,
        mailbox: Mailbox,
        plan: Plan,
        command: Command,
        box: sandbox.Sandbox | None,
        ranks: Sequence[Mapping[str, str]] = ({},),
        log: IO[bytes] | None = None,
    ) -> None:
        self.mailbox, self._plan, self._began = mailbox, plan, time.monotonic()
        mailbox.open(plan)
        paths = [str(mailbox.folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | (box.environment() if box else sandbox.preload())
        environment |= {VARIABLE: str(mailbox.folder), "PYTHONPATH": os.pathsep.join(paths)}
        self.trees = [ProcessTree(command.to_start, {**environment, **x}, log) for x in ranks]
        self._may_leave_running = box is None
        self._limit_reached_at: float | None = None
        self._exited_at: float | None = None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        is_over = kind is None and self.has_exited and self._limit_reached_at is None
        for tree in self.trees:
            tree.end(leaves_running=self._may_leave_running and is_over)

    @property
    def has_exited(self) -> bool:
        return all(tree.status is not None for tree in self.trees)

    def reports(self) -> list[Report]:
        return sorted(self.mailbox.read("reports").values(), key=lambda each: each.time_ns)

    def seen(self) -> Seen:
        gaps: list[Gap] = list(self.mailbox.read("gaps").values())
        for words in self.mailbox.unfollowed():
            reason = "Python ignores PYTHONPATH under -E, -I and -S, and has to be 3.10 or later"
            gaps.append(Gap(f"`{words}` loaded PyTorch, and could not be followed: {reason}", True))
        if self._limit_reached_at is None and (left := self._left_running()):
            gaps.append(Gap(f"the command left `{left[0]}` running, which computed nothing", False))
        endings = sorted(self.mailbox.read("endings").values(), key=lambda each: each.time_ns)
        statuses = [tree.status for tree in self.trees if self._limit_reached_at is None]
        status = next(filter(None, statuses), 0)
        reports = self.reports()
        alive = {each.pid for each in reports if psutil.pid_exists(each.pid)}
        is_training = any(each.is_training for each in reports)
        for name in self.mailbox.remote_launchers():
            text = f"{name} starts work that a check cannot follow or keep from your files"
            text += ", so it was refused" * self._plan.is_private
            text += "; put `amp_regress check` in the command that it runs"
            gaps.append(Gap(text, not is_training or status != 0, is_fatal=self._plan.is_private))
        if self._limit_reached_at is not None and self._plan.has_stages:
            gaps.append(Gap("--steps ended the command, and any later line did not run", False))
        return Seen(reports, endings, gaps, alive, status)

    def wait(self, on_look: Callable[[], None]) -> None:
        while not self.is_over():
            on_look()
            time.sleep(SECONDS_BETWEEN_LOOKS if time.monotonic() < self._began + 60 else 0.5)

    def is_over(self) -> bool:
        """Also of what the command left in the background, and once `--steps` are done."""
        reports = self.reports()
        at_limit = [each for each in reports if each.reached_limit]
        if at_limit:
            self._limit_reached_at = self._limit_reached_at or time.monotonic()
        elif not self.has_exited:
            return False
        alive = {process.pid for tree in self.trees for process in tree.processes()}
        if not alive and self.has_exited:
            return True
        # These may be the server's children, and no part of a tree.
        others = {each.pid for each in reports if psutil.pid_exists(each.pid)}
        is_computing = any(x.pid in others and x.is_training and not x.is_final for x in reports)
        rest = min(tree.idle_seconds(others) for tree in self.trees)
        if self._limit_reached_at is None:
            self._exited_at = self._exited_at or time.monotonic()
            is_monitor = time.monotonic() > self._exited_at + _SECONDS_TO_START_PYTHON and not any(
                "python" in each for each in self._left_running()
            )
            return not is_computing and (rest >= _SECONDS_AT_REST or is_monitor)
        stopped = set(map(int, self.mailbox.read("stopped")))
        is_unwinding = any(x.pid in others - stopped and x.stage.is_main_thread for x in at_limit)
        if is_unwinding and not self._plan.is_private:
            return False  # It may be writing a checkpoint.
        if len(alive) == 1 and others <= stopped:
            return True
        patience = max(_LEAST_SECONDS_TO_STOP, self._limit_reached_at - self._began)
        needed = _SECONDS_AT_REST_IN_TRAINING if is_computing or is_unwinding else _SECONDS_AT_REST
        return rest >= needed or time.monotonic() > self._limit_reached_at + patience

    def _left_running(self) -> list[str]:
        """Their command lines, without the helper that multiprocessing always leaves to end."""
        found = (each.as_dict(["cmdline"]) for tree in self.trees for each in tree.processes())
        with contextlib.suppress(psutil.Error):
            lines = [shlex.join(each["cmdline"]) for each in found if each["cmdline"]]
            return [each for each in lines if "resource_tracker" not in each]
        return []
