"""Carries out the reruns that the core asks for, each in the way that works for this script."""

import contextlib
import dataclasses
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import psutil

from amp_regress._core import checks, diagnosis
from amp_regress._patches.patch import Patch
from amp_regress._patches.proposer import Proposer
from amp_regress._rerun.core_loop import can_take
from amp_regress._rerun.settings import Settings
from amp_regress._script.report import Process, Request, Result
from amp_regress._script.rerunner import Rerunner

# A real GPU, or another number of threads, adds in another order.
_REPEATS_WITHIN = 0.01
_MOST_LANES = 3


class _DisturbedError(Exception):
    """A rerun in the background raised, which proves nothing until it has run alone."""


class Reruns:
    """A context. `as_written` is the request that repeats the first run."""

    def __init__(
        self,
        rerunner: Rerunner,
        as_written: Request,
        proposer: Proposer,
        process: Process | None,
        ranks: int,
        seconds: float,
    ) -> None:
        self._rerunner, self._as_written = rerunner, as_written
        self._ranks, self._seconds = ranks, seconds
        self._proposer = proposer
        self._repeats: dict[int, diagnosis.Trial] = {}
        self._written = Settings.unpacked(as_written.written)
        self._cores = process.threads if process else 1
        self.lanes = 1
        """How many fit side by side."""
        if process and self._written.gpu.emulated and ranks == 1 and self._cores > 1:
            # A control in fp32 may need twice as much memory as the first run.
            room = psutil.virtual_memory().available // (1024 * process.peak_kib) - 1
            self.lanes = max(1, min(_MOST_LANES, room))
        self._threads = ThreadPoolExecutor(self.lanes)
        self._background: list[Future[diagnosis.Trial | None]] = []
        self._early: dict[tuple[Any, ...], Future[diagnosis.Trial | None]] = {}

    def __enter__(self) -> "Reruns":
        return self

    def __exit__(self, *exception: object) -> None:
        self._rerunner.is_cancelled.set()
        self._threads.shutdown()

    def repeat(self, steps: int) -> diagnosis.Trial:
        if steps not in self._repeats:
            request = dataclasses.replace(self._as_written, steps=steps)
            self._repeats[steps] = self._patched(request, 0)
        return self._repeats[steps]

    def start_early(self, wanted: Settings, steps: int, watched: bool) -> None:
        """Runs a trial beside the others, for `trial` to pick up."""
        self._background.append(future := self._threads.submit(self._trial, wanted, steps, watched))
        self._early[repr(wanted.packed()), steps, watched] = future

    def trial(self, fields: tuple[Any, ...], steps: int, watched: bool) -> diagnosis.Trial | None:
        wanted = Settings(*fields)
        if watched and wanted.packed() == self._as_written.written:
            return self.repeat(steps)
        early = self._early.pop((repr(wanted.packed()), steps, watched), None)
        if early is not None:
            with contextlib.suppress(_DisturbedError):
                return early.result()
        return self._trial(wanted, steps, watched)

    def _trial(self, wanted: Settings, steps: int, watched: bool) -> diagnosis.Trial | None:
        if wanted.scaler != self._written.scaler and wanted.precision == self._written.precision:
            setup = self._as_written.setup
            if not (setup.called_backward or setup.updated):
                return None  # No loss scale matters to inference.
        if not can_take(wanted, self._written):
            return None
        request = dataclasses.replace(
            self._as_written, wanted=wanted.packed(), steps=steps, is_watched=watched
        )
        if wanted.patch:
            return self._patched(request, wanted.patch)
        result = self._run(request)
        refuses = result.error and len(result.trial.trace) < 2 and self._as_written.setup.cast_dtype
        if refuses and wanted.precision != self._written.precision:
            is_control = wanted == Settings(self._written.gpu, "fp32", "off")
            other = self._patched_to_fp32(request) if is_control else None
            result = other or self._disguised(request) or result
        return result.trial

    def _patched(self, request: Request, number: int) -> diagnosis.Trial:
        result = self._run(dataclasses.replace(request, notes_values=True), self._proposer[number])
        if result.values is not None:
            self._proposer.note_run(number, result.values)
        return result.trial

    def _patched_to_fp32(self, request: Request) -> Result | None:
        """For a script whose casts cannot be intercepted."""
        for patch in self._proposer.propose(diagnosis.Wish("fp32")):
            result = self._run(request, self._proposer[patch.id])
            if not result.trial.broke_down and result.narrow_dtype is None:
                return result
        return None

    def _disguised(self, request: Request) -> Result | None:
        """For a script that asserts its dtypes."""
        known = self._as_written.setup.checks_dtypes
        precision = Settings.unpacked(request.wanted).precision
        if precision in known:
            return None
        known[precision] = True
        result = self._run(request)
        known[precision] = result.error is None
        return result if known[precision] else None

    def _run(self, request: Request, patch: Patch | None = None) -> Result:
        patch = patch or Patch()
        is_in_background = threading.current_thread() is not threading.main_thread()
        if is_in_background or not all(each.done() for each in self._background):
            # Threads that wait for a core would slow down every rerun.
            shared = dataclasses.replace(request, threads=max(1, self._cores // self.lanes))
            if not (result := self._most_telling(shared, patch)).error:
                return result
            # Another rerun may have held its port, or taken the memory.
            if is_in_background:
                raise _DisturbedError
            wait(self._background)
        return self._most_telling(request, patch)

    def _most_telling(self, request: Request, patch: Patch) -> Result:
        results = self._rerunner.run(request, patch, self._ranks, self._seconds)
        # A rank that fails takes the others down with errors of their own.
        broken = [each for each in results if each.trial.broke_down]
        if broken:
            return min(broken, key=lambda each: each.error is not None)
        for other in results[1:]:
            results[0].trial.add_findings_of(other.trial)
        return results[0]


def has_same_start(first: checks.Trace, again: checks.Trace) -> bool:
    if not first or not again:
        return not first and not again
    a, b = first[0].loss, again[0].loss
    return math.isclose(a, b, rel_tol=_REPEATS_WITHIN) or not (math.isfinite(a) or math.isfinite(b))
