"""Measures each step of a Python loop, be it a step function's, a trainer's or a script's."""

import math
import weakref
from collections.abc import Iterable, MutableMapping, Sequence

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp_regress._core import checks, diagnosis
from amp_regress._observe.events import Listener, Update
from amp_regress._observe.model import ModelView, parameters_of
from amp_regress._observe.penalty import GradientPenalty
from amp_regress._observe.watch_feed import note_learning_rates
from amp_regress._rerun.scaling import Scaling
from amp_regress._torch.scalers import scale_of
from amp_regress._torch.tensors import norms_of, unobserved, values_of

_STEPS_LOOKED_AT = 64


class Tracer(Listener):
    """It and its `penalty` listen ahead of `scaling`, which may clear or hide the gradients."""

    def __init__(self, view: ModelView, optimizers: Sequence[Optimizer]) -> None:
        self.trace = checks.Trace()
        self.optimizers = optimizers
        self.fixed_scale: float | None = None
        """By which the loop multiplies its loss itself."""
        self.scale = 1.0
        """On the gradients, as the loop finds them after the backward pass."""
        self.scaling: Scaling | None = None
        self.watch: diagnosis.Watch | None = None
        """Is told of the loss scale and the learning rates."""
        self.penalty = GradientPenalty()
        self._view, self._weights = view, _WeightChanges()
        self._should_hold_schedule = False
        self._begin_step()

    def _begin_step(self) -> None:
        self.updated: list[Optimizer] = []
        """Those that have had their turn in this step."""
        self._loss = 0.0
        self._sizes: dict[Optimizer | None, tuple[float, float]] = {}
        self._scaler_scale: float | None = None
        self._first_scale: float | None = None
        self._scaled_before = 1.0
        self._skipped = self._changed = False

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        self._scaler_scale = scale_of(scaler)
        self.scale = self._scaler_scale * self._factor_on([])
        if self.scaling is None or self.scaling.is_as_written:
            self._scaled_before = scaled_before or 1

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        with unobserved():
            value = sum(float(x if x.dim() == 0 else x.float().mean()) for x in losses)
            self.scale = (self._scaler_scale or 1) * self._factor_on(losses)
        if self._first_scale is None:
            self._first_scale = self.scale
        whole, is_dynamic = self.scale * self._scaled_before, self._scaler_scale is not None
        self._loss += value / (whole or 1)
        if self.scaling is not None:
            whole, is_dynamic = whole * self.scaling.own_factor(), self.scaling.is_dynamic
        if self.watch is not None:
            self.watch.set_loss_scale(whole, is_dynamic)

    def after_backward(self) -> None:
        # A generator's backward pass adds to its critic's gradients, which nothing then uses.
        for each in [x for x in self.optimizers if x not in self.updated] or (None,):
            self._sizes[each] = self._size_of(each)

    def on_scaler_step(self, scaler: GradScaler | None, optimizer: Optimizer) -> None:
        if optimizer not in self._sizes:  # The gradients come from autograd.grad.
            self._sizes[optimizer] = self._size_of(optimizer)

    def on_update(self, update: Update) -> None:
        self.on_scaler_step(update.scaler, update.optimizer)
        self.updated.append(update.optimizer)
        self._weights.meet(update.optimizer)
        if self.watch is not None:
            note_learning_rates(self.watch, update.optimizer)

    def after_update(self, update: Update) -> None:
        self._should_hold_schedule = update.skipped
        if self._should_hold_schedule:
            self._skipped = True
        elif not self._changed:
            groups = update.optimizer.param_groups
            with unobserved():
                rests = all("initial_lr" in each and each["lr"] == 0 for each in groups)
                self._changed = (
                    rests or self._is_moving() or self._weights.have_changed(update.optimizer)
                )

    def on_schedule(self, scheduler: LRScheduler) -> None:
        if self._should_hold_schedule and self.watch is not None:
            self.watch.note_schedule_ahead()
        self._should_hold_schedule = False

    def has_dropped_gradients(self) -> bool:
        """They were not finite, and the loop has cleared them."""
        bad = [each for each, (norm, _) in self._sizes.items() if not math.isfinite(norm)]
        return bool(bad) and all(math.isfinite(self._size_of(each)[0]) for each in bad)

    def end_step(self, was_dropped: bool, loss: float | None = None) -> None:
        """With `was_dropped`, the loop left its update out. `loss` is what it says itself."""
        sizes = [self._sizes[each] for each in self.updated] or list(self._sizes.values())
        norm = math.hypot(*(norm for norm, _ in sizes))
        largest = max((x for _, x in sizes), default=0) if math.isfinite(norm) else norm
        scale = self.scale if self._first_scale is None else self._first_scale
        skipped = self._skipped or was_dropped
        if self.scaling is not None:
            scale *= self.scaling.own_factor()
            skipped = skipped if (found := self.scaling.end_step()) is None else found
        if was_dropped and self._scaler_scale is None and self.watch is not None:
            self.watch.set_loss_scale(scale, True)  # It has a dynamic scaler of its own.
        # Without an optimiser, a loop may be meant to stop at the gradients.
        changed = (self._changed or not self.updated) and not skipped
        loss = self.penalty.loss_to_record(self._loss if loss is None else loss, skipped)
        self.trace.add_step(loss, norm, largest, scale, skipped, changed)
        self._begin_step()

    def _factor_on(self, losses: list[torch.Tensor]) -> float:
        return self.fixed_scale or 1.0

    def _is_moving(self) -> bool:
        """In a long run, weights that changed in the last step are only looked at now and then."""
        count = len(self.trace)
        return count > _STEPS_LOOKED_AT and count % 8 != 0 and self.trace[-1].changed_weights

    def _size_of(self, optimizer: Optimizer | None) -> tuple[float, float]:
        """The norm of its gradients and their largest magnitude, without the loss scale."""
        parameters = parameters_of(optimizer) if optimizer else self._view.parameters().values()
        with unobserved():
            norm, largest = size_of(each.grad for each in parameters)
        return norm / (self.scale or 1), largest / (self.scale or 1)


def size_of(gradients: Iterable[torch.Tensor | None]) -> tuple[float, float]:
    """Their norm and their largest magnitude, worked out on their own device."""
    groups: dict[object, list[torch.Tensor]] = {}
    for gradient in gradients:
        if gradient is not None:
            is_plain = type(gradient) is torch.Tensor and not gradient.is_sparse
            if (values := gradient if is_plain else values_of(gradient)).numel():
                groups.setdefault((values.device, values.dtype), []).append(values)
    norms, largest = [], 0.0
    for group in groups.values():
        wide = torch.promote_types(group[0].dtype, torch.float32)
        own = norms_of(group, wide).tolist()
        if math.inf in own and not wide.is_complex:  # Finite gradients can have such a norm.
            own = norms_of(group, torch.float64).tolist()
        norms += own
        largest = max(largest, *norms_of(group, wide, math.inf).tolist())
    return math.hypot(*norms), largest


class _WeightChanges:
    """Looks at one small parameter that changed last time, and at the rest only if it has not."""

    def __init__(self) -> None:
        self._digests: dict[int, int] = {}
        self._witnesses: MutableMapping[Optimizer, list[torch.Tensor]] = weakref.WeakKeyDictionary()

    def meet(self, optimizer: Optimizer) -> None:
        """Call it ahead of an update."""
        if optimizer not in self._witnesses:
            self._witnesses[optimizer] = []
            with unobserved():
                self.have_changed(optimizer)

    def have_changed(self, optimizer: Optimizer) -> bool:
        if any(map(self._has_changed, self._witnesses[optimizer])):
            return True
        changed = list(filter(self._has_changed, sorted(parameters_of(optimizer), key=torch.numel)))
        self._witnesses[optimizer] = changed[:1]
        return bool(changed)

    def _has_changed(self, parameter: torch.Tensor) -> bool:
        if not parameter.requires_grad and parameter.grad is None:  # Master weights need none.
            return False
        before = self._digests.get(id(parameter))
        now = self._digests[id(parameter)] = checks.digest_of({"": values_of(parameter)})
        return now != before
