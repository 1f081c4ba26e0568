"""One thread of the command: its run, and when that reports to the check."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from amp_regress._core import diagnosis
from amp_regress._observe.events import Call, Listener
from amp_regress._observe.line_values import LineValues
from amp_regress._rerun.settings import Settings
from amp_regress._script.inside.op_tracer import ScriptOpTracer
from amp_regress._script.inside.position import PositionFeed
from amp_regress._script.inside.recorder import ScriptRecorder
from amp_regress._script.inside.replay import ScriptReplay
from amp_regress._script.inside.reporting import process_around, report_of
from amp_regress._script.inside.run import Change, ScriptRun, gpu_of
from amp_regress._script.inside.trial import Changes
from amp_regress._script.mailbox import Ending, Mailbox, Plan
from amp_regress._script.report import Report, Request, Stage, trace_name

# A process may be killed at any moment, so it reports as it goes, in this share of its time.
_SHARE_OF_TIME_FOR_REPORTS = 0.005
# The first few come at once. A step may call its modules thousands of times, so not all of them do.
_PROMPT_REPORTS = 12


class FollowedThread(Listener):
    def __init__(
        self,
        mailbox: Mailbox,
        plan: Plan,
        environment: dict[str, str],
        values: LineValues,
        after_step: Callable[[], None],
        at_limit: Callable[["FollowedThread"], None],
    ) -> None:
        self.is_finished = False
        self._mailbox, self._plan, self._environment = mailbox, plan, environment
        self._after_step, self._at_limit = after_step, at_limit
        self._request: Request | None = pickle.loads(plan.trial) if plan.trial else None
        self._pid, self._has_begun = os.getpid(), False
        self._work_at_fork = 0.0
        self._stage: Stage | None = None
        self._name, self._next_report, self._told_of_fault = "", 0.0, False
        self._reports_made = 0
        self._replay = replay = ScriptReplay(plan.recording) if plan.recording else None
        wanted = self._request and Settings.unpacked(self._request.wanted)
        rank, world_size = _rank()
        options = diagnosis.WatchOptions(plan.allow, True, rank if world_size > 1 else None)
        limit = plan.steps or (replay.steps if replay else None)
        gpu = wanted.gpu if wanted else gpu_of(plan.profile)
        run = self._run = ScriptRun(gpu, options, limit, replay, plan.is_cell).__enter__()
        if plan.has_stages:  # Its forward passes may make what a later stage trains on.
            run.steps.training_follows = True
        outbox = mailbox.folder / "recordings" if plan.is_private else None
        self._recorder = ScriptRecorder(plan.record, outbox, run) if plan.record else None
        changes: list[Change] = []
        if self._request is not None:
            if self._request.threads:
                torch.set_num_threads(self._request.threads)
            run.tracer.fixed_scale = Settings.unpacked(self._request.written).loss_scale or 1.0
            run.values = values if self._request.notes_values else None
            if not self._request.is_edited:
                changes.append(Changes(run, self._request).precision.applied())
        run.tracer.on_row, run.steps.on_limit = self._on_row, self._on_limit
        self._op_tracer = None
        if plan.traces_ops and self._request is None:
            self._op_tracer = ScriptOpTracer(run, self._append_to_trace)
            run.last_listeners.append(self._op_tracer)
        run.last_listeners += (self, PositionFeed(mailbox, run.steps))
        run.observe(changes)

    @property
    def has_computed(self) -> bool:
        """A forked process has its parent's history, which is not its own."""
        if self._pid != os.getpid():
            return self._run.watch.multiply_adds() != self._work_at_fork
        is_main = threading.current_thread() is threading.main_thread()
        has_fault = is_main and self._run.watch.first_fault() is not None
        is_foiled = self._replay is not None and self._replay.mismatch is not None
        return self._has_begun or is_foiled or has_fault or self._run.has_arithmetic

    @property
    def is_inside_a_step(self) -> bool:
        return self._run.steps.is_training and self._run.steps.has_gradients

    @property
    def ends_the_command(self) -> bool:
        """Forward passes alone may prepare the data for a later process, which trains."""
        return self._run.steps.is_training or self._is_on_trial

    def finish(
        self, ending: Ending | None, *, is_cut_short: bool = False, reached_limit: bool = False
    ) -> None:
        if self.is_finished:
            return
        self.is_finished = True
        if self.has_computed:
            self._begin()
            self._run.finish(is_cut_short or ending is not None)
            if self._recorder is not None:
                self._recorder.close()
            if self._op_tracer is not None:
                self._op_tracer.close()
            self._report(ending, reached_limit and self.ends_the_command)

    def note_fork(self) -> None:
        self._work_at_fork = self._run.watch.multiply_adds()
        if self._op_tracer is not None:
            self._op_tracer.note_fork()

    def close(self) -> None:
        self._run.__exit__()

    def on_forward(self, call: Call) -> None:
        self._begin()

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        self._begin()

    def after_module(self, name: str, call: Call, output: Any) -> None:
        """A server's thread may wait for ever after its last forward pass."""
        if "." not in name and (not self._run.steps.is_training or self._has_untold_fault):
            self._report_news()

    def after_backward(self) -> None:
        """With gradient accumulation, the step's end may be hours away."""
        if self._has_untold_fault:
            self._report_news()

    @property
    def _has_untold_fault(self) -> bool:
        if self._request is not None or self._told_of_fault:
            return False
        return self._run.watch.first_fault() is not None

    def _begin(self) -> None:
        if (self._has_begun and self._pid == os.getpid()) or get_worker_info() is not None:
            return
        self._pid, self._has_begun = os.getpid(), True
        self._stage, self._next_report, self._told_of_fault = None, 0.0, False
        self._reports_made = 0
        rank, world_size = _rank()
        if world_size > 1:  # A process of mp.spawn learns of its rank only as it runs.
            self._run.watch.set_rank(rank)
        if self._request is not None and self._is_on_trial:
            self._run.steps.limit = self._request.steps
            self._run.steps.training_follows = self._request.is_training
        self._report_news()

    @property
    def _is_on_trial(self) -> bool:
        return self._request is not None and self._request.stage == self._own_stage()

    def _on_row(self) -> None:
        if self.is_finished:
            return
        self._begin()
        self._after_step()
        run, request = self._run, self._request
        if request is None or not self._is_on_trial:
            self._report_news()
            return
        has_fault = request.is_watched and run.watch.first_fault() is not None
        is_bad = has_fault or run.tracer.trace.has_broken_down()
        is_long_enough = run.steps.is_training and run.steps.count >= request.steps
        if is_long_enough or (is_bad and (run.steps.is_training or not run.steps.optimizers)):
            self._at_limit(self)

    def _on_limit(self) -> None:
        """Whoever started a thread or a worker for inference may be waiting for its answer."""
        stage = self._own_stage()
        is_alone = stage.is_main_thread and not stage.is_child
        if get_worker_info() is None and (self.ends_the_command or is_alone):
            self._at_limit(self)

    def _report_news(self) -> None:
        if self.is_finished or self._request is not None or self._pid != os.getpid():
            return
        has_fault = self._run.watch.first_fault() is not None
        if has_fault != self._told_of_fault or (began := time.monotonic()) >= self._next_report:
            began, self._told_of_fault = time.monotonic(), has_fault
            self._report(None, False)
            self._reports_made += 1
            is_early = self._reports_made < _PROMPT_REPORTS
            pause = 0 if is_early else (time.monotonic() - began) / _SHARE_OF_TIME_FOR_REPORTS
            self._next_report = began + pause

    def _report(self, ending: Ending | None, reached_limit: bool) -> None:
        is_asked = self.is_finished and self._request is None
        report = report_of(
            self._run,
            self._replay,
            ending,
            self._recorder.notes if self._recorder else [],
            (self._own_stage(), *_rank()),
            (self.is_finished, reached_limit),
            self._request is None or self._request.is_watched,
            process_around(self._environment) if is_asked else None,
        )
        self._mailbox.post("reports", self._name, report)

    def _append_to_trace(self, content: bytes) -> None:
        """A full disk must not stop the user's training. The check then finds steps missing."""
        name = trace_name(os.getpid(), self._own_stage(), _rank()[0])
        file = self._mailbox.folder / "traces" / f"{name}.{self._name}"
        with contextlib.suppress(OSError), file.open("ab") as stream:
            stream.write(content)

    def _own_stage(self) -> Stage:
        if self._stage is None:
            is_main = threading.current_thread() is threading.main_thread()
            kind = _program(), is_main, multiprocessing.parent_process() is not None
            reports: list[Report] = list(self._mailbox.read("reports").values()) if is_main else []
            earlier = [x for x in reports if x.is_final and x.stage[:3] == kind]
            self._stage = Stage(*kind, sum(x.rank == _rank()[0] for x in earlier))
            self._name = uuid.uuid4().hex
        return self._stage


def _program() -> str:
    """Without its folder, since Lightning starts its other ranks by the whole path."""
    return "".join(sys.argv[:1]).rpartition("/")[2]


def _rank() -> tuple[int, int]:
    """And the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(count)) if rank.isdecimal() and count.isdecimal() else (0, 1)
