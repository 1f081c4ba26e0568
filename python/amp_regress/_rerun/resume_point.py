"""Where a rerun of the user's loop begins, when that is not the state at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._core.recording import Spike

BatchSource = Literal["step", "loader", "forward"]
"""A step function's argument, what a DataLoader yielded, or a forward call's (args, kwargs)."""


@dataclass(frozen=True)
class RecordedSpike:
    figures: Spike
    is_of_loss: bool
    """Or else of the gradient norm."""
    trained: frozenset[str]
    """The names of the parameters of the optimiser that met it."""


@dataclass(frozen=True)
class ResumePoint:
    """A recorded step. Whatever `restore` and `before_call` change is undone afterwards."""

    name: str
    batches: Sequence[Any]
    """One for each call of the step function. They are used again if the run is longer."""
    restore: Callable[[torch.nn.Module, Sequence[Optimizer], Sequence[GradScaler]], None]
    """Puts the recorded state into the user's objects, ahead of each run."""
    before_call: Callable[[int], None] = lambda index: None
    """Sets the random state for `batches[index]`."""
    gpu: str | None = None
    """The profile to emulate where no real GPU is at hand; None for the plain CPU."""
    first_step: int = 0
    steps: int = 1
    """How many were recorded. The failure is in the last."""
    failure: str = "a failure"
    """What was recorded, to follow "the recording shows"."""
    notes: Sequence[str] = ()
    """Printed under the answer."""
    batch_source: BatchSource = "step"
    batches_in_steps: Sequence[int] = ()
    """How many of `batches` each recorded step took."""
    spike: RecordedSpike | None = None
    is_failure: bool = True
    """False for a spike, and for a step that the user chose."""
