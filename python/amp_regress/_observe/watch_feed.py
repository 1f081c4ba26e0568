"""Tells the core's watch, which sees only ops, where in the training loop they are."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._compiled import places
from amp_regress._core import diagnosis
from amp_regress._observe import source_lines  # noqa: F401  It gives each fault its line.
from amp_regress._observe.events import Call, Listener, Update
from amp_regress._observe.model import ModelView
from amp_regress._torch.scalers import scale_of


def leave_module(watch: diagnosis.Watch, output: Any) -> None:
    """A model's outputs are the tensors that it returns, alone or directly in a container."""
    watch.leave_module()
    if watch.wants_outputs():
        parts = output.values() if isinstance(output, Mapping) else output
        parts = parts if isinstance(output, Mapping | tuple | list) else [output]
        watch.note_outputs([part for part in parts if isinstance(part, torch.Tensor)])


def note_learning_rates(watch: diagnosis.Watch, optimizer: Optimizer) -> None:
    """A rate that is a tensor counts as not rising, since reading it would wait for the GPU."""
    rates = []
    for group in optimizer.param_groups:
        now = group.get("lr")
        full = group.get("max_lr", group.get("initial_lr", now))
        is_known = isinstance(now, int | float) and isinstance(full, int | float)
        rates.append(diagnosis.LearningRate(*((now, full) if is_known else (1, 1))))
    watch.note_learning_rates(rates)


class ModuleFeed(Listener):
    """For a watch whose owner tells it of steps, scales and tensors."""

    def __init__(self, watch: diagnosis.Watch) -> None:
        self._watch = watch

    def on_module(self, name: str) -> None:
        self._watch.enter_module(name)
        places.note_module(self._watch, name)

    def after_module(self, name: str, call: Call, output: Any) -> None:
        leave_module(self._watch, output)
        places.note_module_end()

    def on_other_module(self, path: str) -> None:
        self.on_module(path)

    def after_other_module(self) -> None:
        self._watch.leave_module()
        places.note_module_end()


class LoopFeed(ModuleFeed):
    """`fixed_scale` is a factor by which the loop multiplies its loss without a GradScaler."""

    def __init__(self, watch: diagnosis.Watch, view: ModelView, fixed_scale: float) -> None:
        super().__init__(watch)
        self.steps = 0
        self._view = view
        self._fixed_scale = fixed_scale
        self._state_sizes: dict[Optimizer, int] = {}
        watch.name_tensors(view.state(()))
        if fixed_scale != 1:
            watch.set_loss_scale(fixed_scale, False)

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        scale = self._fixed_scale * (scaled_before or 1) * scale_of(scaler)
        self._watch.set_loss_scale(scale, True)

    def on_update(self, update: Update) -> None:
        note_learning_rates(self._watch, update.optimizer)
        # An optimiser makes its state during its first step.
        if self._state_sizes.get(update.optimizer) != (size := len(update.optimizer.state)):
            self._state_sizes[update.optimizer] = size
            self._watch.name_tensors(self._view.state(self._state_sizes))

    def on_step_end(self) -> None:
        self.steps += 1
        self._watch.begin_step(self.steps)

    def release(self) -> None:
        """So that a finished watch keeps no optimiser alive."""
        self._state_sizes.clear()
