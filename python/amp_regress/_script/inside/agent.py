"""Emulates and watches each thread of a process, from the moment that it imports PyTorch."""

import contextlib
import gc
import hashlib
import io
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from amp_regress._emulation import stand_ins
from amp_regress._observe.line_values import LineValues
from amp_regress._script.inside import source_edits
from amp_regress._script.inside.beginning import begin_alike
from amp_regress._script.inside.endings import StepsDone, ending_of, flush_output
from amp_regress._script.inside.followed_thread import FollowedThread
from amp_regress._script.inside.refusals import Refusals, refusal_in, uncaught
from amp_regress._script.mailbox import Gap, Mailbox, Plan
from amp_regress._torch.patches import target

# A thread that is older than the import of PyTorch is followed from its first call of one of these.
_FIRST_CALLS = [
    target(f"torch.{name}")
    for name in ("cuda.is_available", "manual_seed", "nn.Module.__init__", "nn.Module._call_impl")
]


class Agent:
    def __init__(
        self, mailbox: Mailbox, plan: Plan, process: str, environment: dict[str, str]
    ) -> None:
        self._mailbox, self._plan, self._environment = mailbox, plan, environment
        self._threads: dict[threading.Thread, FollowedThread] = {}
        self._older = set(threading.enumerate()) - {threading.current_thread()}
        self._refusals = Refusals()
        self._has_ended = self._ends_the_command = False
        self._for_good = contextlib.ExitStack()
        self._values = LineValues()
        self._notes_values = plan.trial is not None and pickle.loads(plan.trial).notes_values
        if self._notes_values:
            self._for_good.enter_context(self._values.noted())
            source_edits.follow_configs(self._values.note_file)
        self.follow_this_thread()
        os.register_at_fork(after_in_child=self._after_fork)
        begin_alike(mailbox, plan, process)
        for each in _FIRST_CALLS if self._older else ():
            self._for_good.enter_context(each.wrapped(self._adopter(each), all_threads=True))

    def follow_this_thread(self) -> None:
        thread = threading.current_thread()
        if thread not in self._threads and not self._has_ended and get_worker_info() is None:
            self._threads[thread] = FollowedThread(
                self._mailbox,
                self._plan,
                self._environment,
                self._values,
                self._after_step,
                self._at_limit,
            )

    def end_this_thread(self, error: BaseException | None, is_abrupt: bool = False) -> None:
        followed = self._threads.pop(threading.current_thread(), None)
        if get_worker_info() is not None:
            return
        if (refusal := refusal_in(error)) is not None:
            self._refusals.forget(refusal)
            self._post([uncaught(refusal)])
        if followed is not None:
            if error is not None and self._notes_values:
                self._values.note_error(error)
            if threading.current_thread() is threading.main_thread() or followed.has_computed:
                self._post(self._refusals.caught(followed.is_inside_a_step))
            followed.finish(None if refusal else ending_of(error), is_cut_short=bool(refusal))
            self._post_stand_ins(followed)
            if is_abrupt:  # The script's own contexts are still open around ours.
                self._for_good.callback(lambda: followed)
            else:
                followed.close()

    def has_only_prepared(self) -> bool:
        """A worker of multiprocessing may be given any task, so it never counts."""
        followed = self._threads.get(threading.current_thread())
        return not (followed is None or followed.has_computed or multiprocessing.parent_process())

    def end_process(self, error: BaseException | None, is_abrupt: bool) -> None:
        self._has_ended = True
        self.end_this_thread(error, is_abrupt)
        if self._ends_the_command:
            self._wait_to_be_killed()

    def _after_fork(self) -> None:
        if followed := self._threads.get(threading.current_thread()):
            followed.note_fork()

    def _adopter(self, patched: Any) -> Callable[..., Any]:
        def adopt(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() not in self._older:
                return original(*args, **kwargs)
            self._older.remove(threading.current_thread())
            self.follow_this_thread()
            return getattr(*patched.find())(*args, **kwargs)

        return adopt

    def _after_step(self) -> None:
        self._post(self._refusals.caught(False))

    def _at_limit(self, followed: FollowedThread) -> None:
        """The first time, the script may unwind. If it comes back, it has caught that."""
        is_first_time = not followed.is_finished
        self._ends_the_command |= followed.ends_the_command
        self._after_step()
        followed.finish(None, reached_limit=True)
        self._post_stand_ins(followed)
        if is_first_time and self._plan.trial is None:
            raise StepsDone
        if self._ends_the_command:
            self._wait_to_be_killed()
        flush_output()
        os._exit(0)

    def _post_stand_ins(self, followed: FollowedThread) -> None:
        if followed.has_computed:  # A launcher may import what it never runs.
            self._post(Gap(text, hides_training=False) for text in stand_ins.used())

    def _post(self, gaps: Iterable[Gap]) -> None:
        for gap in gaps:  # Ranks say the same, and it is told once.
            self._mailbox.post("gaps", hashlib.sha256(ascii(gap).encode()).hexdigest(), gap)

    def _wait_to_be_killed(self) -> NoReturn:
        """So that no shell goes on to its next line, and no other rank loses its connection."""
        flush_output()
        for each in gc.get_objects() if not self._plan.is_private else ():
            if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with contextlib.suppress(Exception):
                    each.flush()
        self._mailbox.post("stopped", str(os.getpid()), None)
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
