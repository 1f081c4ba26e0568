"""The few numbers that the Recorder reads in each step, and what counts as a failure."""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._recording_values import json_number

STUCK_SKIPS = 32
"""So many skips in a row at one scale mean that the scaler is not backing off."""


class Trigger(enum.IntEnum):
    """Where ranks differ, the highest is the job's."""

    none = 0
    scale_collapse = 1
    nonfinite_grads = 2
    nonfinite_loss = 3


TRIGGER_WORDS = {
    "scale_collapse": "a collapsing loss scale",
    "nonfinite_grads": "non-finite gradients about to be applied",
    "nonfinite_loss": "a non-finite loss",
}


@dataclasses.dataclass(frozen=True)
class StepRecord:
    step: int
    loss: float | None
    loss_scale: float
    skipped: bool
    module_norms: Mapping[str, float]
    """Of the gradients that reach the optimiser. Empty where none did."""

    @property
    def grad_norm(self) -> float | None:
        # Not math.hypot, which turns a NaN beside an infinity into infinity.
        squares = sum(norm * norm for norm in self.module_norms.values())
        return math.sqrt(squares) if self.module_norms else None

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "loss": None if self.loss is None else json_number(self.loss),
            "grad_norm": None if self.grad_norm is None else json_number(self.grad_norm),
            "loss_scale": json_number(self.loss_scale),
            "skipped": self.skipped,
            "module_norms": {name: json_number(norm) for name, norm in self.module_norms.items()},
        }


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(bool(values_of(tensor).isfinite().all()) for tensor in tensors)


def read(scalars: Sequence[torch.Tensor]) -> list[float]:
    """With one transfer, and so one wait, for each device and dtype."""
    values = [0.0] * len(scalars)
    for places in _by_kind(scalars).values():
        stacked = torch.stack([scalars[place] for place in places])
        for place, value in zip(places, stacked.tolist(), strict=True):
            values[place] = value
    return values


def _by_kind(tensors: Sequence[torch.Tensor]) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    places = collections.defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.device, tensor.dtype].append(place)
    return places


def _norms_of(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """In at least fp32, and left on the device."""
    dense = [values_of(gradient) for gradient in gradients]
    norms = list(dense)
    for (_, dtype), places in _by_kind(dense).items():
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else None
        group = torch._foreach_norm([dense[place] for place in places], 2, dtype=wide)
        for place, norm in zip(places, group, strict=True):
            norms[place] = norm
    return norms


def _module_norms(names: Iterable[str], norms: Iterable[float], scale: float) -> dict[str, float]:
    """Gathers the parameters' norms by top-level module, and divides out the loss scale."""
    squares: dict[str, float] = collections.defaultdict(float)
    for name, norm in zip(names, norms, strict=True):
        squares[name.partition(".")[0]] += norm * norm
    return {
        name: math.sqrt(total) / scale if scale else math.nan for name, total in squares.items()
    }


def measure(
    step: int,
    losses: Sequence[torch.Tensor],
    parameters: Mapping[str, torch.Tensor],
    optimizer: Optimizer,
    scaler: GradScaler | None,
    withheld: bool,
) -> tuple[StepRecord, list[torch.Tensor]]:
    """The step's record and gradients. Only the first read has queued work to wait for."""
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    gradients = {
        name: parameter.grad
        for name, parameter in parameters.items()
        if not withheld and id(parameter) in trained and parameter.grad is not None
    }
    # The scaler calls a fused optimiser in every step, and leaves it to skip and to unscale.
    found_inf, grad_scale = (getattr(optimizer, key, None) for key in ("found_inf", "grad_scale"))
    values = read([*losses, *_norms_of(list(gradients.values()))])
    skipped = withheld or (found_inf is not None and bool(found_inf))
    scale = 1.0 if grad_scale is None else float(grad_scale)
    record = StepRecord(
        step=step,
        loss=sum(values[: len(losses)]) / len(losses) if losses else None,
        loss_scale=1.0 if scaler is None else scaler.get_scale(),
        skipped=skipped,
        module_norms={} if skipped else _module_norms(gradients, values[len(losses) :], scale),
    )
    return record, list(gradients.values())


class Judge:
    """The outcomes `nonfinite_loss` and `nonfinite_grads`, decided step by step."""

    def __init__(self) -> None:
        self._scale = math.nan
        self._skips_at_scale = 0

    def trigger_of(self, record: StepRecord, gradients: Sequence[torch.Tensor]) -> Trigger:
        if not record.skipped or record.loss_scale != self._scale:
            self._skips_at_scale = 0
        self._scale = record.loss_scale
        self._skips_at_scale += record.skipped
        if record.loss is not None and not math.isfinite(record.loss):
            return Trigger.nonfinite_loss
        if record.skipped:
            is_routine = record.loss_scale > 1 and self._skips_at_scale < STUCK_SKIPS
            return Trigger.none if is_routine else Trigger.scale_collapse
        # Finite gradients can have a norm that overflows, so a bad norm is only a suspicion.
        if math.isfinite(record.grad_norm or 0.0) or all_finite(gradients):
            return Trigger.none
        return Trigger.nonfinite_grads
