"""What is kept of a step while it runs."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from amp_regress._emulation.context import current_emulation
from amp_regress._observe.model import device_of
from amp_regress._recording.buffer_snapshot import BufferSnapshot
from amp_regress._recording.originals import Originals
from amp_regress._recording.random_state import compact, random_state
from amp_regress._recording.values import Encoder, Node, prefixed
from amp_regress._rerun.resume_point import BatchSource

MAX_MICRO_BATCHES = 1024
"""Bounds the memory of a loop that never reaches its optimiser."""
LOSSES_PER_CHECK = 64


class StepStart:
    """What a forward pass may change, and where it runs."""

    def __init__(self, model: nn.Module) -> None:
        self.device = device_of(model)
        self.emulation = current_emulation()
        self.snapshot = BufferSnapshot(model)


class MicroBatch:
    """A copy of a batch, with the random state that came with it."""

    def __init__(
        self, batch: object, source: BatchSource, device: torch.device, place: object = None
    ) -> None:
        self.source = source
        self.place = place
        """Equal for batches that the same line of the loop asked for."""
        self.left_out: set[str] = set()
        self.flaw: str | None = None
        self.random_state = random_state(device)
        try:
            self.node = Encoder(torch.clone, device, self.left_out).encode(batch, "")
        except Exception as error:
            self.flaw = str(error)

    def to_node(self, name: str) -> Node:
        return {
            "batch": prefixed(self.node, f"batch.{name}"),
            "random": Encoder().encode(compact(self.random_state), f"random.{name}"),
        }


@dataclasses.dataclass
class Calls:
    """What a replay feeds to one step."""

    number: int
    batches: list[MicroBatch] = dataclasses.field(default_factory=list)
    options: dict[Optimizer, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    """Of each optimiser that has had its turn: of each parameter group, as the update found it."""

    @property
    def source(self) -> BatchSource | None:
        return self.batches[0].source if self.batches else None

    def to_node(self, optimizers: list[Optimizer]) -> Node:
        options = [self.options.get(each) or options_of(each) for each in optimizers]
        return {
            "step": self.number,
            "options": Encoder().encode(options, f"options.{self.number}"),
            "updates": [optimizers.index(each) for each in self.options],
            "micro_batches": [
                batch.to_node(f"{self.number}.{index}") for index, batch in enumerate(self.batches)
            ],
        }


class OpenStep:
    """A step from its first micro-batch until the next step begins.

    Weights, optimiser and scaler stay as they are until an update, so they need no copy unless
    another update follows it. Buffers, random state and batches change on the way there.
    """

    def __init__(self, number: int, start: StepStart) -> None:
        self.start = start
        self.calls = Calls(number)
        self.originals = Originals()
        self.losses: list[torch.Tensor] = []
        """Since the last update."""
        self._awaits_backward: list[bool] = []
        self.flaw: str | None = None
        """Why this step cannot be saved."""
        self.updated: list[Optimizer] = []
        self.is_counted = False

    def add_batch(self, batch: MicroBatch) -> None:
        batches = self.calls.batches
        if self.flaw is not None:
            return
        if batch.source != self.calls.source:
            batches.clear()
        self.flaw = batch.flaw
        if len(batches) == MAX_MICRO_BATCHES:
            self.flaw = f"over {MAX_MICRO_BATCHES} micro-batches came without an update"
        if self.flaw is not None:
            batches.clear()
            raise ValueError(self.flaw)
        batches.append(batch)

    def add_loss(self, loss: torch.Tensor | float) -> None:
        if not isinstance(loss, torch.Tensor):
            loss = torch.tensor(float(loss), dtype=torch.float64)
        # Also a copy, since `loss /= micro_batches` is common.
        self.losses.append(mean_of(loss))
        if len(self.losses) > MAX_MICRO_BATCHES:
            self.losses.append(self.losses.pop() + self.losses.pop())
        # The hook must not hold the step: a loss that the user keeps would keep all the copies.
        unvisited = self._awaits_backward = [True] if loss.requires_grad else []
        if loss.requires_grad:
            loss.register_hook(lambda _: unvisited.clear())  # type: ignore[no-untyped-call]

    def may_be_abandoned(self) -> bool:
        """The last loss had no backward pass, or the step has become unusually long."""
        count = len(self.losses)
        return count > 0 and (bool(self._awaits_backward) or count % LOSSES_PER_CHECK == 0)


def mean_of(loss: torch.Tensor) -> torch.Tensor:
    return loss.detach().mean(dtype=torch.promote_types(loss.dtype, torch.float32))


def options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
        for group in optimizer.param_groups
    ]
