"""Measures a script's steps, whose loss scale and whose end nobody tells us."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from amp_regress._compiled import places
from amp_regress._core import diagnosis
from amp_regress._observe.events import Call
from amp_regress._observe.model import ModelView
from amp_regress._observe.training_setup import TrainingSetup
from amp_regress._observe.watch_feed import leave_module
from amp_regress._rerun.tracer import Tracer
from amp_regress._script.inside.steps import ScriptSteps
from amp_regress._torch.graph import constant_factor
from amp_regress._torch.tensors import unobserved, values_of

# A smaller factor on the loss is a weight, and no loss scale.
_LEAST_LOSS_SCALE = 8


class ScriptTracer(Tracer):
    """Without training, a step's loss is 0, or NaN if the model's output is not finite."""

    watch: diagnosis.Watch

    def __init__(
        self, watch: diagnosis.Watch, view: ModelView, steps: ScriptSteps, setup: TrainingSetup
    ) -> None:
        super().__init__(view, steps.optimizers)
        self.on_row: Callable[[], None] = lambda: None
        self.watch, self._steps, self._setup = watch, steps, setup
        self._depth, self._is_inferring = 0, False
        self._is_dropped, self._output_is_finite = False, True
        steps.on_restart, steps.was_given_up = self._restart, self._was_given_up
        steps.has_updated_weights = watch.has_updated_weights

    def on_forward(self, call: Call) -> None:
        self._is_inferring = not self._steps.is_training

    def on_module(self, name: str) -> None:
        self._depth += 1
        self.watch.enter_module(name)
        places.note_module(self.watch, name)

    def after_module(self, name: str, call: Call, output: Any) -> None:
        leave_module(self.watch, output)
        places.note_module_end()
        self._depth -= 1
        if self._depth == 0 and self._is_inferring:
            self._is_inferring = False
            with unobserved():
                self._output_is_finite &= _is_finite(output)

    def after_backward(self) -> None:
        super().after_backward()
        self._steps.end_after_backward()

    def on_step_end(self) -> None:
        steps = self._steps
        if steps.is_training:
            self.end_step(self._is_dropped)
        elif not (steps.is_past_limit and self._output_is_finite and not self.watch.first_fault()):
            # The passes that only wait for training to begin count once one of them goes wrong.
            while len(self.trace) < steps.count - 1:
                self.end_step(False, 0)
            self.end_step(False, 0 if self._output_is_finite else math.nan)
        self._depth, self._is_dropped, self._output_is_finite = 0, False, True
        self.watch.begin_step(steps.first_step + steps.count)
        self.on_row()

    def _restart(self) -> None:
        self.trace.clear()
        self.watch.begin_step(self._steps.first_step)

    def _was_given_up(self) -> bool:
        self._is_dropped = self.has_dropped_gradients()
        return self._is_dropped

    def _factor_on(self, losses: list[torch.Tensor]) -> float:
        if self.fixed_scale == 1 or self._scaler_scale is not None or not losses:
            return 1.0
        factor = constant_factor(losses[0])
        if self.fixed_scale is None:
            self._setup.note_products(self.watch)
            is_scale = self._setup.narrow_dtype is torch.float16 and factor >= _LEAST_LOSS_SCALE
            self.fixed_scale = factor = factor if is_scale else 1.0
        return factor


def _is_finite(output: object) -> bool:
    """Of its first floating-point tensor, such as the logits. There, -inf is a mask."""
    parts = output.values() if isinstance(output, Mapping) else output
    for part in parts if isinstance(output, Mapping | tuple | list) else [output]:  # type: ignore[attr-defined]
        if isinstance(part, torch.Tensor) and part.is_floating_point() and not part.is_meta:
            part = torch.func.debug_unwrap(part)
            values = part.values() if part.is_nested else values_of(part)
            return values.numel() == 0 or bool(values.float().amax() < math.inf)
    return True
