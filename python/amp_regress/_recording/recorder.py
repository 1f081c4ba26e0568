"""Joins a training loop, and saves the step that fails with the state that it began in."""

from __future__ import annotations

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar, get_args

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._core.recording import Trigger
from amp_regress._observe.events import Listener, Update
from amp_regress._observe.observer import Observer
from amp_regress._observe.steps import Steps
from amp_regress._recording.meter import Meter, StepRecord
from amp_regress._recording.open_step import OpenStep, options_of
from amp_regress._recording.ranks import Ranks
from amp_regress._recording.saver import Saver
from amp_regress._recording.step_tracker import StepTracker
from amp_regress._recording.trained import Trained, listed
from amp_regress._recording.triggers import FAILURES, SAVED, SPIKES, TRIGGER_WORDS, Alarms, OnSpike
from amp_regress._recording.warner import Warner, warn
from amp_regress._rerun.pause import is_rerunning
from amp_regress._rerun.resume_point import BatchSource

_Self = TypeVar("_Self", bound="Recorder")
_open_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


class TrainingStopped(RuntimeError):
    """Raised ahead of the failing step's update, by a Recorder that was asked to stop.

    To go on after it, call `scaler.update()` and clear the gradients.

    Examples:
        >>> recorder = amp_regress.Recorder("runs", model, optimizer, automatic=True, stop=True)
        >>> with amp_regress.emulate("a100"), recorder:
        ...     step(too_large[0])
        Traceback (most recent call last):
        amp_regress._recording.recorder.TrainingStopped: a non-finite loss at step 0; saved in ...
    """

    def __init__(self, message: str, recording: Path | None = None) -> None:
        super().__init__(message)
        self.recording = recording
        """The folder of the recording, or None if it could not be saved."""


class _UpdateListener(Listener):
    def __init__(self, callback: Callable[[Update], None]) -> None:
        self._callback = callback

    def on_update(self, update: Update) -> None:
        self._callback(update)


class Recorder:
    """Saves a training step that fails or spikes, with the state that it began in, for replay.

    A recording holds training data and the model's weights. Training gives the same bits with a
    Recorder and without. Once built it raises only to stop: a full disk is a warning. It triggers
    on:

    - `nonfinite_loss`: a micro-batch's loss is infinite or NaN, even if the scaler skips the step.
    - `nonfinite_grads`: the optimiser is about to apply a non-finite gradient.
    - `scale_collapse`: the scaler skips a step at a scale of 1 or less, or 32 in a row at one
      scale.
    - `loss_spike`, `grad_spike`: the value tops the maximum of the last 100 steps by 8 times that
      maximum's lead over their median, and by half the median. Among positive values, its ratio to
      the maximum also has to exceed the maximum's to the median. A gradient norm, taken after
      clipping, has to be 3 times the median too. This starts after 20 steps, and leaves zeros out.

    One failure gives one recording: the next needs a sound step in between. A loop that meets a NaN
    with `continue`, an exception or `sys.exit` is recorded too.

    A step ends at `scaler.step` or `optimizer.step`, so accumulation, clipping and closures need
    nothing more. Calls under `no_grad` in eval mode are ignored. Keep `batch` and `loss` outside
    compiled functions and CUDA graphs. Each step copies its batches and the model's buffers on
    their device, and the host waits for the GPU at the update, and with `automatic` also at
    `scaler.scale`.

    With several optimisers, each update is judged by its own gradients and losses. The weights and
    state of all but the last are copied on their device ahead of their update, so allow for that
    memory. If one steps only on every n-th batch, put the count in the batch, so that a replay
    takes the same branch.

    Under DistributedDataParallel, make one on every rank, at the same point. When one triggers,
    each saves its own batches in `step_N_rank_R`, and with `stop` all raise in that step. If a rank
    has no Recorder, the model is not the wrapper, or under `join()`, each rank records only what it
    sees. FSDP, `DTensor` and `ZeroRedundancyOptimizer` are refused.

    Args:
        folder: Where recordings go. Runs may share it, and nothing in it is deleted or overwritten.
        model: Holds every parameter of `optimizer`, so pass an `nn.ModuleDict` of a GAN's networks.
            Under DistributedDataParallel, pass the wrapper.
        optimizer: One, or a sequence of them.
        scaler: One, or a sequence of them. One that steps an optimiser is also found without this.
        automatic: Find the batches and losses by watching this thread, without calls to `batch` and
            `loss`. A batch is what a `DataLoader` yielded, or else the model's arguments, which
            leaves out targets that only the loss gets. Still call `batch` if you prefetch by
            yourself, and `loss` if you leave a step ahead of `backward`.
        stop: Raise `TrainingStopped` at a trigger other than a spike, in place of a warning.
        on_spike: "record", "stop" (which also records) or "ignore".
        trigger: Is called ahead of each update, and returns true to have its step recorded. Its
            argument has `step`, `loss`, `grad_norm`, `module_norms`, `loss_scale`, `skipped` and
            `optimizer`, an index.
        max_recordings: For each rank, counting those already in `folder`. The last place is kept
            for a non-finite value, a collapse or a stop.
        first_step: The number of the next step, for a resumed run.
        trace_steps: How many of the latest steps the trace covers.
        rewind: Copy the state to host memory once in so many steps, and keep the batches since.
            A recording then starts from that copy, ahead of the update that led to the failure.

    Examples:
        >>> with amp_regress.emulate("a100"):
        ...     with amp_regress.Recorder("runs", model, optimizer, automatic=True) as recorder:
        ...         losses = [step(batch) for batch in batches + too_large]
        >>> [path.name for path in recorder.recordings]
        ['step_4']
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        scaler: GradScaler | Sequence[GradScaler | None] | None = None,
        *,
        automatic: bool = False,
        stop: bool = False,
        on_spike: OnSpike = "record",
        trigger: Callable[[StepRecord], object] | None = None,
        max_recordings: int = 3,
        first_step: int = 0,
        trace_steps: int = 500,
        rewind: int = 0,
    ) -> None:
        self._is_closed = True
        counts = {"max_recordings": max_recordings, "first_step": first_step, "rewind": rewind}
        for name, value in (counts | {"trace_steps": trace_steps}).items():
            least = 0 if name in counts else 1
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if on_spike not in get_args(OnSpike):
            raise ValueError(f'on_spike must be "record", "stop" or "ignore", not {on_spike!r}')
        if trigger is not None and not callable(trigger):
            raise TypeError(f"trigger must be a function, not {type(trigger).__name__}")
        trained = self._trained = Trained(model, listed(scaler))
        for each in listed(optimizer):
            trained.add(each)

        self.folder = Path(folder).absolute()
        """Where it saves."""
        self._warner = Warner()
        self._ranks = Ranks(model, trained.names)
        self._saver = Saver(self.folder, trained, self._ranks, max_recordings, trace_steps, rewind)
        self.recordings: list[Path] = self._saver.saved
        """The folders that it has saved."""
        self._alarms = Alarms(self._ranks, self._warner, stop, on_spike, trigger)
        self._steps = StepTracker(trained, self._warner, first_step, automatic)
        if self._ranks.count == 1:  # One rank cannot end a step alone.
            self._steps.on_abandoned = self._check_without_update
        self._meters: dict[Optimizer, Meter] = {}
        self._has_updated, self._process = False, os.getpid()
        with self._warner.harmless(f"check {self.folder}"):
            self._saver.check()
        self._observers = contextlib.ExitStack()
        self._is_closed = False
        if self._steps.feed is not None:
            self._observers.enter_context(Observer([self._steps.feed], Steps()))
        for each in trained.optimizers:
            self._follow(each)
        _open_recorders.add(self)

    @property
    def step(self) -> int:
        """The number of the step under way, or of the next. Skipped steps count."""
        return self._steps.number

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Follows an optimiser that is built later. The model must hold its parameters by now."""
        if not self._is_closed and (new := self._trained.add(optimizer)) is not None:
            self._follow(new)

    def batch(self, batch: object, *, source: BatchSource = "step") -> None:
        """Call it ahead of each micro-batch's forward pass, with the step function's argument.

        A batch may nest mappings, lists, tuples and dataclasses 32 levels deep, with tensors,
        `PackedSequence`s, NumPy arrays, numbers, strings and None in them. Your own classes come
        back with their fields and no methods, and other objects are left out with a warning. A step
        may have 1,024 micro-batches.

        Args:
            source: Tells a replay what else `batch` is: what a DataLoader yielded ("loader"), or
                the model's `(args, kwargs)` ("forward").
        """
        if self._is_listening():
            self._steps.add_batch(batch, source)

    def loss(self, loss: torch.Tensor | float) -> None:
        """Call it with each micro-batch's loss, before the scaler multiplies it."""
        if self._is_listening():
            self._steps.add_loss(loss)

    def save(self) -> Path | None:
        """Saves the step under way as `step_N_saved`, on this rank only, and returns its folder.

        After the update it saves the updated state, unless `rewind` has an earlier one. It does not
        count towards `max_recordings`, and returns None with a warning if it cannot save.
        """
        if self._is_closed or is_rerunning.get():
            return None
        self._steps.take_waiting()
        try:
            if self._steps.open is None:
                raise ValueError("no step is under way")
            return self._saver.save(self._steps.open, SAVED, [self._ranks.rank])
        except Exception as error:
            warn(f"nothing could be saved in {self.folder}: {error}")
            return None

    def close(self) -> None:
        """Leaves the loop, as the end of a `with` block does, and saves a failed open step."""
        if self._is_closed or self._process != os.getpid():
            return
        self._is_closed = True
        self._observers.close()
        step = self._steps.open
        if step is not None and (step.losses or not step.updated):
            # Under a scaler, gradients that it has not judged yet may overflow routinely.
            self._check_without_update(step, withheld=bool(self._trained.scalers))
        self._steps.end()
        self._saver.rewind.clear()
        self._steps.feed = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_is_closed"):
            self.close()

    def _follow(self, optimizer: Optimizer) -> None:
        # What backward gets is a share of the step's loss, and what the user shows is a sample.
        self._meters[optimizer] = Meter(self._trained, optimizer, self._steps.feed is not None)
        listeners = [_UpdateListener(self._on_update)]
        self._observers.enter_context(Observer(listeners, Steps([optimizer]), any_thread=True))

    def _is_listening(self) -> bool:
        is_validating = not torch.is_grad_enabled() and self._trained.is_in_eval()
        return not (self._is_closed or is_rerunning.get() or is_validating)

    def _on_update(self, update: Update) -> None:
        if is_rerunning.get():
            return
        optimizer, step = update.optimizer, self._steps.open
        if update.scaler is not None:
            self._trained.adopt(update.scaler, optimizer)
        if self._steps.feed is not None:
            if step is None or (step.updated and not step.losses):  # As with autograd.grad.
                self._steps.take_waiting()
            self._steps.feed.note_update()
        elif not self._has_updated and step is not None and not step.losses:
            warn(
                "recorder.loss() was not called ahead of the optimiser's step, "
                "so a non-finite loss will not be noticed"
            )
        with self._warner.harmless("check a step"):
            self._steps.current()
        # Ranks sign in ahead of a backward pass, and a recorder may be made after the first.
        is_shared = self._has_updated or self._steps.has_batches or self._steps.feed is None
        self._has_updated = True
        self._check(optimizer, update.withheld, reached_update=True, is_shared=is_shared)
        if self._steps.open is not None:
            self._steps.pass_update(self._steps.open, optimizer)

    def _check_without_update(self, step: OpenStep, withheld: bool = True) -> None:
        due = [each for each in self._meters if each not in step.updated] or list(self._meters)
        if due:
            self._check(due[0], withheld, reached_update=False, is_shared=False)

    def _check(
        self, optimizer: Optimizer, withheld: bool, reached_update: bool, is_shared: bool
    ) -> None:
        step, own, record = self._steps.open, Trigger.none, None
        if step is not None:
            with self._warner.harmless("check a step"):
                step.calls.options.setdefault(optimizer, options_of(optimizer))
                losses, step.losses = step.losses, []
                record, own = self._meters[optimizer].measure(step.calls.number, losses, withheld)
                self._saver.add_to_trace(record)
        if record is not None:
            own = self._alarms.wanted(own, record, reached_update)
        # Whatever went wrong above, a rank has to take part in what follows.
        triggers, stop = self._alarms.agree(own, is_shared, may_stop=not self._is_closed)
        trigger, recording, message = max(triggers), None, ""
        is_new = self._alarms.is_news(optimizer, trigger, record is None or record.skipped)
        if trigger != Trigger.none:
            recording, message = self._report(optimizer, triggers, is_new, stop)
        if trigger in FAILURES or stop:
            self._saver.rewind.clear()
        elif step is not None and record is not None and not step.updated:
            with self._warner.harmless("keep an earlier state"):
                self._saver.rewind.remember(step, record.skipped)
        if stop:
            self._steps.end()
            if is_shared:
                with self._warner.harmless("wait for the other ranks"):
                    self._ranks.gather(0)  # A launcher kills them all as soon as one exits.
            raise TrainingStopped(message, recording)
        if is_new:
            warn(message)

    def _report(
        self, optimizer: Optimizer, triggers: list[Trigger], is_new: bool, stop: bool
    ) -> tuple[Path | None, str]:
        step, trigger = self._steps.open, max(triggers)
        ranks = [rank for rank, each in enumerate(triggers) if each == trigger]
        number = step.calls.number if step else self.step
        failure = f"{TRIGGER_WORDS[trigger.name]} at step {number}"
        if len(ranks) < len(triggers):
            failure += f" on rank {', '.join(map(str, ranks))}"
        if not is_new or step is None:
            return None, failure
        is_own_spike = trigger in SPIKES and triggers[self._ranks.rank] == trigger
        spike = self._meters[optimizer].spike if is_own_spike else None
        try:
            self._saver.require_room(may_take_last=trigger in FAILURES or stop)
            index = self._trained.optimizers.index(optimizer)
            path = self._saver.save(step, trigger.name, ranks, failed_optimizer=index, spike=spike)
        except Exception as error:
            return None, f"{failure}; it could not be saved in {self.folder}: {error}"
        return path, f"{failure}; saved in {path}"


@atexit.register
def _close_all() -> None:
    """Many loops exit or raise at a non-finite loss."""
    for recorder in list(_open_recorders):
        recorder.close()
