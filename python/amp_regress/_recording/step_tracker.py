"""Where a loop's steps begin and end."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from amp_regress._observe.model import device_of
from amp_regress._recording.automatic import Feed
from amp_regress._recording.meter import read
from amp_regress._recording.open_step import LOSSES_PER_CHECK, MicroBatch, OpenStep, StepStart
from amp_regress._recording.trained import Trained
from amp_regress._recording.warner import Warner
from amp_regress._rerun.resume_point import BatchSource


class StepTracker:
    def __init__(self, trained: Trained, warner: Warner, number: int, automatic: bool) -> None:
        self._trained, self._warner, self.number = trained, warner, number
        self.open: OpenStep | None = None
        self.feed = Feed(trained, warner, self._has_batch, self.add_loss) if automatic else None
        self.on_abandoned: Callable[[OpenStep], None] | None = None
        """Gets a step that the loop left at a non-finite loss, without reaching the optimiser."""
        self.has_batches = self._updates_repeat = False

    def add_batch(self, batch: object, source: BatchSource) -> None:
        if self.feed is None:
            self._end_if_abandoned()
        with self._warner.harmless("keep a batch"):
            if self.feed is not None:
                self.feed.offer(batch, source)
            else:
                self._add_batches(None, [MicroBatch(batch, source, device_of(self._trained.model))])

    def _add_batches(self, start: StepStart | None, batches: Sequence[MicroBatch]) -> None:
        if self.open is not None and self._begins_step(self.open, batches[0]):
            self.end()
        if self.open is None:
            self.open = OpenStep(self.number, start or StepStart(self._trained.model))
        self.has_batches = True
        for batch in batches:
            self.open.add_batch(batch)
            if left_out := ", ".join(sorted(batch.left_out)):
                self._warner.once(left_out, f"a recording will lack the batch's {left_out}")

    def take_waiting(self) -> None:
        start, batches = self.feed.take() if self.feed else (None, [])
        if batches:
            self._end_if_abandoned()
            with self._warner.harmless("keep a batch"):
                self._add_batches(start, batches)

    def add_loss(self, loss: torch.Tensor | float) -> None:
        self.take_waiting()
        with self._warner.harmless("keep a loss"):
            self.current().add_loss(loss)

    def current(self) -> OpenStep:
        if self.open is not None and self.open.updated and len(self._trained.optimizers) == 1:
            self.end()
        if self.open is None:
            self.open = OpenStep(self.number, StepStart(self._trained.model))
            if self.feed is not None:
                self.open.flaw = "neither a DataLoader's batch nor a call of the model was seen"
            else:
                self.open.flaw = "recorder.batch() was not called ahead of the forward pass"
                self._warner.once("batch", f"step {self.number} cannot be saved: {self.open.flaw}")
        return self.open

    def pass_update(self, step: OpenStep, optimizer: Optimizer) -> None:
        """Copies what the update overwrites, if another may follow it in this step."""
        self._updates_repeat |= self._is_complete(step)
        step.updated.append(optimizer)
        if self._is_complete(step):
            self._count(step)
            if not self._updates_repeat:
                step.originals.clear()
                return
        with self._warner.harmless("copy an optimiser's state"):
            step.originals.keep_scalers(self._trained.scalers)
            step.originals.keep(optimizer)

    def end(self) -> None:
        if self.open is not None:
            self._count(self.open)
            self.open = None

    def _end_if_abandoned(self) -> None:
        step, is_abandoned = self.open, False
        # A sound loop should not wait for its losses.
        if step is None or self.on_abandoned is None or not step.may_be_abandoned():
            return
        with self._warner.harmless("read a loss"):
            is_abandoned = not math.isfinite(sum(read(step.losses[-LOSSES_PER_CHECK:])))
        if is_abandoned:
            self.on_abandoned(step)
            self.end()

    def _is_complete(self, step: OpenStep) -> bool:
        return bool(step.updated) and all(each in step.updated for each in self._trained.optimizers)

    def _has_batch(self) -> bool:
        step = self.open
        return not (not step or step.calls.source in (None, "forward") or self._is_complete(step))

    def _begins_step(self, step: OpenStep, batch: MicroBatch) -> bool:
        """After an update, a batch that was only watched may be for the next optimiser's turn."""
        if not step.updated:
            return False
        if batch.place is None or batch.source != step.calls.source or self._is_complete(step):
            return True
        return batch.place == step.calls.batches[0].place

    def _count(self, step: OpenStep) -> None:
        self.number += not step.is_counted
        step.is_counted = True
