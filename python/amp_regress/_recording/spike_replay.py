"""How high a recorded spike rises in a replay."""

from __future__ import annotations

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from amp_regress._observe.events import Listener, Update
from amp_regress._observe.model import ModelView, parameters_of
from amp_regress._rerun.resume_point import RecordedSpike
from amp_regress._rerun.tracer import size_of
from amp_regress._torch.scalers import scale_of
from amp_regress._torch.tensors import unobserved


class SpikeListener(Listener):
    """Listen to the recorded steps, and no more. Then read `peak`."""

    def __init__(self, spike: RecordedSpike, model: nn.Module) -> None:
        self.peak: float | None = None
        """None if the optimiser that met the spike never had its turn."""
        self._spike = spike
        parameters = ModelView(model).parameters()
        self._trained = {id(parameters[name]) for name in spike.trained}
        self._losses: list[float] = []
        self._scale = 1.0

    @property
    def recurs(self) -> bool:
        return self.peak is not None and self._spike.figures.recurs(self.peak)

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        self._scale = scale_of(scaler)

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        with unobserved():
            self._losses.append(
                sum(float(each.double().mean()) for each in losses) / (self._scale or 1)
            )

    def on_update(self, update: Update) -> None:
        if any(id(each) in self._trained for each in parameters_of(update.optimizer)):
            value = self._loss() if self._spike.is_of_loss else _norm_at(update)
            if value is not None and (self.peak is None or not value <= self.peak):
                self.peak = value
        self._losses, self._scale = [], 1.0

    def _loss(self) -> float | None:
        """A loop may divide its micro-batches' losses by their number, or not."""
        if not self._losses:
            return None
        total = sum(self._losses)
        recorded = self._spike.figures.value
        return min(total, total / len(self._losses), key=lambda each: abs(each - recorded))


def _norm_at(update: Update) -> float | None:
    if update.skipped:
        return None
    with unobserved():
        norm, _ = size_of(each.grad for each in parameters_of(update.optimizer))
        # A fused optimiser unscales by itself.
        scale = getattr(update.optimizer, "grad_scale", None)
        return norm / (1.0 if scale is None else float(scale))


def spike_note(spike: RecordedSpike, peak: float | None, fp32_peak: float | None = None) -> str:
    figures = spike.figures
    measure = "loss" if spike.is_of_loss else "gradient norm"
    recorded = f"the {measure} rose from about {figures.usual:.3g} to {figures.value:.3g}"
    if peak is None:
        return f"the spike did not reproduce: {recorded}, and the replay applied no such update."
    if not figures.recurs(peak):
        return f"the spike did not reproduce: {recorded}, and is {peak:.3g} in the replay."
    note = f"the spike reproduced: {recorded}, and is {peak:.3g} in the replay."
    if fp32_peak is None:
        return note
    note += f" In fp32 it is {fp32_peak:.3g}"
    if not figures.recurs(fp32_peak):
        return f"{note}, so mixed precision causes it."
    if fp32_peak - figures.usual < (peak - figures.usual) / 2:
        return f"{note}, so mixed precision adds to it."
    return f"{note}, so look at the batch, and at the updates that led to these weights."
