"""Carries out the reruns that the core asks for, each in the way that works for this script."""

import contextlib
import dataclasses
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import psutil

from amp_regress._core import checks, diagnosis
from amp_regress._rerun.core_loop import can_take
from amp_regress._rerun.settings import Settings
from amp_regress._script.edits import Edit, Sources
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
        process: Process | None,
        ranks: int,
        seconds: float,
    ) -> None:
        self.edits: dict[str, Edit] = {}
        """For each precision: the one that was seen to bring it about."""
        self._rerunner, self._as_written = rerunner, as_written
        self._ranks, self._seconds = ranks, seconds
        self._sources = Sources(rerunner.command, process.source_files if process else [])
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

    def repeat(self) -> diagnosis.Trial:
        return self._run(self._as_written).trial

    def start_early(self, wanted: Settings, steps: int, watched: bool) -> None:
        """Runs a trial beside the others, for `trial` to pick up."""
        self._background.append(future := self._threads.submit(self._trial, wanted, steps, watched))
        self._early[repr(wanted.packed()), steps, watched] = future

    def trial(self, fields: tuple[Any, ...], steps: int, watched: bool) -> diagnosis.Trial | None:
        wanted = Settings(*fields)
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
        if wanted.precision == self._written.precision:
            return self._run(request).trial
        # An edit is the better proof of a fix. A control only has to run, and is surer without.
        is_plain = wanted == Settings(self._written.gpu, wanted.precision, "off")
        result = self._edited(request) if is_plain and wanted.precision != "fp32" else None
        result = result or self._run(request)
        if result.error and len(result.trial.trace) < 2 and self._as_written.setup.cast_dtype:
            other = self._edited(request) if is_plain and wanted.precision == "fp32" else None
            result = other or self._disguised(request) or result
        return result.trial

    def edit_for_scale(self, scale: float) -> Edit | None:
        """One that gives the script this fixed loss scale, and with which it trains soundly."""
        for edit in self._sources.number_edits(self._written.loss_scale or math.nan, scale):
            trial = self._run(self._as_written, edit).trial
            if trial.trace.is_sound() and not trial.has_fault:
                return edit
        return None

    def _edited(self, request: Request) -> Result | None:
        precision = Settings.unpacked(request.wanted).precision
        known = self.edits.get(precision)
        edits = self._sources.precision_edits(self._written.precision, precision)
        for edit in [known] if known else edits:
            result = self._run(request, edit)
            is_sound = not result.trial.broke_down
            if is_sound and (result.narrow_dtype or "fp32") == precision:
                self.edits[precision] = edit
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

    def _run(self, request: Request, edit: Edit | None = None) -> Result:
        is_in_background = threading.current_thread() is not threading.main_thread()
        if is_in_background or not all(each.done() for each in self._background):
            # Threads that wait for a core would slow down every rerun.
            shared = dataclasses.replace(request, threads=max(1, self._cores // self.lanes))
            if not (result := self._most_telling(shared, edit)).error:
                return result
            # Another rerun may have held its port, or taken the memory.
            if is_in_background:
                raise _DisturbedError
            wait(self._background)
        return self._most_telling(request, edit)

    def _most_telling(self, request: Request, edit: Edit | None) -> Result:
        results = self._rerunner.run(request, edit, self._ranks, self._seconds)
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
