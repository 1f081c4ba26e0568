"""Measures each step of a script, and tells the core's watch of its loss scale."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._core import checks, diagnosis
from amp_regress._observe.events import Call, Listener, Update
from amp_regress._observe.model import parameters_of
from amp_regress._observe.penalty import GradientPenalty
from amp_regress._observe.training_setup import TrainingSetup
from amp_regress._rerun.scaling import Scaling
from amp_regress._script.inside.models import Models
from amp_regress._script.inside.steps import ScriptSteps
from amp_regress._torch.graph import constant_factor
from amp_regress._torch.scalers import scale_of
from amp_regress._torch.tensors import norms_of, unobserved, values_of

# A smaller factor on the loss is a weight, and no loss scale.
_LEAST_LOSS_SCALE = 8
_STEPS_LOOKED_AT = 64


class Row(NamedTuple):
    """One step. Without training, its loss is 0, or NaN if the model's output is not finite."""

    loss: float
    grad_norm: float
    loss_scale: float
    skipped: bool
    changed_weights: bool


class Tracer(Listener):
    def __init__(
        self, watch: diagnosis.Watch, models: Models, steps: ScriptSteps, setup: TrainingSetup
    ) -> None:
        self.rows: list[Row] = []
        self.fixed_scale: float | None = None
        """By which the loop multiplies its first loss, without a GradScaler."""
        self.scaling: Scaling | None = None
        """In a rerun with another loss scaling."""
        self.on_row: Callable[[], None] = lambda: None
        self.penalty = GradientPenalty()
        self._watch, self._models, self._steps, self._setup = watch, models, steps, setup
        self._weights = _WeightChanges()
        self._scale = 1.0
        self._running: Call | None = None
        self._begin_step()
        steps.on_restart, steps.was_given_up = self._restart, self._was_given_up

    def _begin_step(self) -> None:
        self._depth = 0
        self._loss = 0.0
        self._norms: dict[Optimizer | None, float] = {}
        self._scaler_scale: float | None = None
        self._total_scale = 1.0
        self._skipped = self._changed = self._is_dropped = False
        self._output_is_finite = True

    def on_forward(self, call: Call) -> None:
        self._running = None if self._steps.is_training else call

    def on_module(self, name: str) -> None:
        self._depth += 1
        self._watch.enter_module(name)

    def after_module(self, name: str, call: Call, output: Any) -> None:
        self._watch.leave_module()
        self._depth -= 1
        if self._depth == 0 and self._running is not None:
            self._running = None
            with unobserved():
                self._output_is_finite &= _is_finite(output)

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        if scaler.is_enabled():
            self._scaler_scale = scale_of(scaler)
            self._total_scale = self._scaler_scale * (1 if self.scaling else scaled_before or 1)

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        is_dynamic = self._scaler_scale is not None
        with unobserved():
            value = sum(float(x if x.dim() == 0 else x.float().mean()) for x in losses)
            self._scale = self._scaler_scale or self._scale_by_hand(losses)
        whole = self._total_scale if is_dynamic else self._scale
        self._loss += value / (whole or 1)
        if self.scaling is not None:
            whole *= self.scaling.own_factor()
            is_dynamic = self.scaling.is_dynamic
        self._watch.set_loss_scale(whole, is_dynamic)

    def after_backward(self) -> None:
        waiting = [each for each in self._steps.optimizers if each not in self._steps.updated]
        for each in waiting or (None,):
            self._norms[each] = self._norm_of(each)
        self._steps.end_after_backward()

    def on_update(self, update: Update) -> None:
        if update.optimizer not in self._norms:  # The gradients come from autograd.grad.
            self._norms[update.optimizer] = self._norm_of(update.optimizer)

    def after_update(self, update: Update) -> None:
        if update.skipped:
            self._skipped = True
        elif self._is_moving():
            self._changed = True
        elif not self._changed:
            with unobserved():
                rests = all(each.get("lr") == 0 for each in update.optimizer.param_groups)
                self._changed = rests or self._weights.have_changed(update.optimizer)

    def on_step_end(self) -> None:
        steps = self._steps
        if not steps.is_training:
            row = Row(0 if self._output_is_finite else math.nan, 0, 1, False, True)
        else:
            norm = math.sqrt(sum(self._norms.get(x, 0) ** 2 for x in steps.updated or self._norms))
            scale, skipped = self._scale, self._skipped or self._is_dropped
            if self.scaling is not None:
                scale *= self.scaling.own_factor()
                skipped = skipped if (found := self.scaling.end_step()) is None else found
            if self._is_dropped and self._scaler_scale is None:
                self._watch.set_loss_scale(scale, True)  # It has a dynamic scaler of its own.
            changed = (self._changed or not steps.updated) and not skipped
            row = Row(
                self.penalty.loss_to_record(self._loss, skipped), norm, scale, skipped, changed
            )
        self.rows.append(row)
        self._begin_step()
        self._watch.begin_step(self._steps.first_step + len(self.rows))
        self.on_row()

    def _is_moving(self) -> bool:
        """In a long run, weights that changed in the last step are only looked at now and then."""
        count = len(self.rows)
        return count > _STEPS_LOOKED_AT and count % 8 != 0 and self.rows[-1].changed_weights

    def _restart(self) -> None:
        self.rows.clear()
        self._watch.begin_step(self._steps.first_step)

    def _was_given_up(self) -> bool:
        """Its gradients were not finite, and have been cleared without an update."""
        bad = [each for each, norm in self._norms.items() if not math.isfinite(norm)]
        self._is_dropped = bool(bad) and all(math.isfinite(self._norm_of(each)) for each in bad)
        return self._is_dropped

    def _scale_by_hand(self, losses: list[torch.Tensor]) -> float:
        if self.fixed_scale == 1 or not losses:
            return 1.0
        factor = constant_factor(losses[0])
        if self.fixed_scale is None:
            self._setup.note_products(self._watch)
            is_scale = self._setup.narrow_dtype is torch.float16 and factor >= _LEAST_LOSS_SCALE
            self.fixed_scale = factor = factor if is_scale else 1.0
        return factor

    def _norm_of(self, optimizer: Optimizer | None) -> float:
        view = self._models.view
        parameters = parameters_of(optimizer) if optimizer else view.parameters().values()
        with unobserved():
            return _norm(each.grad for each in parameters) / (self._scale or 1)


def _norm(gradients: Iterable[torch.Tensor | None]) -> float:
    groups: dict[object, list[torch.Tensor]] = {}
    for gradient in gradients:
        if gradient is not None:
            values = (
                gradient
                if type(gradient) is torch.Tensor and not gradient.is_sparse
                else values_of(gradient)
            )
            groups.setdefault((values.device, values.dtype), []).append(values)
    squares = 0.0
    for group in groups.values():
        wide = torch.promote_types(group[0].dtype, torch.float32)
        norms = norms_of(group, wide).tolist()
        if math.inf in norms and not wide.is_complex:  # Finite gradients can have such a norm.
            norms = norms_of(group, torch.float64).tolist()
        squares += sum(each * each for each in norms)
    return math.sqrt(squares)


def _is_finite(output: object) -> bool:
    """Of its first floating-point tensor, such as the logits. There, -inf is a mask."""
    parts = output.values() if isinstance(output, Mapping) else output
    for part in parts if isinstance(output, Mapping | tuple | list) else [output]:  # type: ignore[attr-defined]
        if isinstance(part, torch.Tensor) and part.is_floating_point() and not part.is_meta:
            part = torch.func.debug_unwrap(part)
            values = part.values() if part.is_nested else values_of(part)
            return values.numel() == 0 or bool(values.float().amax() < math.inf)
    return True


class _WeightChanges:
    """Looks at one small parameter that changed last time, and at the rest only if it has not."""

    def __init__(self) -> None:
        self._digests: dict[int, int] = {}
        self._witnesses: MutableMapping[Optimizer, torch.Tensor] = weakref.WeakKeyDictionary()

    def have_changed(self, optimizer: Optimizer) -> bool:
        witness = self._witnesses.get(optimizer)
        if witness is not None and self._has_changed(witness):
            return True
        parameters = sorted(parameters_of(optimizer), key=torch.numel)
        changed = [each for each in parameters if self._has_changed(each)]
        if changed:
            self._witnesses[optimizer] = changed[0]
        return bool(changed)

    def _has_changed(self, parameter: torch.Tensor) -> bool:
        if not parameter.requires_grad:
            return False
        before = self._digests.get(id(parameter))
        now = self._digests[id(parameter)] = checks.digest_of({"": values_of(parameter)})
        return now != before
