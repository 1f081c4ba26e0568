"""`--recording`: puts a recorded state and its batches in place of a script's first step."""

import gc
from pathlib import Path
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from amp_regress._observe.events import Call, Listener, UnobservedScaler, Update
from amp_regress._recording.automatic import ModelCalls
from amp_regress._recording.files import INDEX, RecordingError
from amp_regress._recording.recording import Recording, contents_of
from amp_regress._recording.replay import resume_point_of
from amp_regress._recording.replay_notes import profile_for
from amp_regress._recording.spike_replay import SpikeListener, spike_note
from amp_regress._rerun.resume_point import ResumePoint
from amp_regress._script.inside.endings import StepsDone
from amp_regress._script.inside.models import Models
from amp_regress._script.inside.steps import ScriptSteps


class ScriptReplay(Listener):
    """After the recorded batches, the script goes on with its own."""

    def __init__(self, folder: Path) -> None:
        # The folder that was given to --record will do, where that leaves no choice.
        inside = list(folder.glob(f"[!.]*/{INDEX}"))
        recording = self._recording = Recording(inside[0].parent if len(inside) == 1 else folder)
        self.first_step = recording.first_step
        self.steps = recording.step - recording.first_step + 1
        self.profile = profile_for(contents_of(recording)[0]["gpu"])
        self._replaces_calls = recording.batch_source == "forward"
        self._point: ResumePoint | None = None
        self._spike: SpikeListener | None = None
        self.mismatch: str | None = None
        self._used = 0

    def listener(self, models: Models, steps: ScriptSteps) -> Listener:
        self._models, self._steps = models, steps
        return self

    @property
    def obstacle(self) -> str | None:
        if self.mismatch is not None or self._point is not None:
            return self.mismatch
        use = "called its model" if self._replaces_calls else "drew a batch from a DataLoader"
        return f"{self._recording.path} was not replayed: the script never {use} for training"

    @property
    def recorded_failure(self) -> tuple[str, int] | None:
        return (self._point.failure, self.steps) if self._point and self._point.is_failure else None

    @property
    def spike_recurs(self) -> bool | None:
        return self._spike.recurs if self._spike else None

    @property
    def notes(self) -> list[str]:
        notes = list(self._point.notes) if self._point else []
        if self._point and self._point.spike and self._spike:
            notes.insert(0, spike_note(self._point.spike, self._spike.peak))
        if self._replaces_calls:
            notes.append(
                "only the model's arguments were recorded, and no other input of the loss."
            )
        return notes

    def replace_batch(self, batch: Any) -> Any:
        if self._replaces_calls or not torch.is_grad_enabled() or not self._has_batch():
            return batch
        return self._next_batch()

    def replace_forward(self, call: Call) -> Call:
        if not (self._replaces_calls and self._has_batch()):
            return call
        if not ModelCalls(self._models.trained_by(self._steps.optimizers)).is_batch(call):
            return call
        args, kwargs = self._next_batch()
        return Call(call.module, tuple(args), dict(kwargs))

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        if self._spike and self._steps.count < self.steps:
            self._spike.on_scale(scaler, scaled_before)

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        if self._spike and self._steps.count < self.steps:
            self._spike.on_loss(losses)

    def on_update(self, update: Update) -> None:
        if self._spike and self._steps.count < self.steps:
            self._spike.on_update(update)

    def _has_batch(self) -> bool:
        return bool(self._steps.optimizers) and self._used < len(self._recording.batches)

    def _next_batch(self) -> Any:
        point = self._point = self._point or self._restored()
        point.before_call(self._used)
        self._used += 1
        return point.batches[self._used - 1]

    def _restored(self) -> ResumePoint:
        optimizers = self._steps.optimizers
        model = self._models.trained_by(optimizers)
        scalers = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), GradScaler) and not isinstance(each, UnobservedScaler)
        ]
        try:
            point = resume_point_of(self._recording, model)
            point.restore(model, optimizers, scalers)
        except RecordingError as error:
            self.mismatch = str(error)
            raise StepsDone from None
        self._spike = SpikeListener(point.spike, model) if point.spike else None
        return point
