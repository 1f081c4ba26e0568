"""Runs a step function with another loss scaling than it was written with, and notes skips."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amp_regress._habits import Habits
from amp_regress._hooks import intercepted, is_scaled_by, parameters_of, unobserved
from amp_regress._settings import UNSCALE_FIRST, Settings, is_real

# A factor on the loss that is divided out again changes nothing but the rounding.
_NEUTRAL_FACTORS = (1, 0.8, 1.25, 0.9, 1.1)


class AddedScaler(GradScaler):
    """For a loop that has none of its own."""


class Scaling:
    """The loop's own GradScaler is adjusted where it has one, so that its calls keep their order.

    Otherwise a scale is put on and taken off within each backward pass, and the loop's clipping and
    accumulation see the gradients that they were written for.
    """

    def __init__(
        self,
        habits: Habits,
        settings: Settings,
        as_written: bool,
        fixed_scale: float,
        parameters: Sequence[torch.Tensor],
        on_gradients: Callable[[float], None],
    ) -> None:
        self._habits, self._settings, self._as_written = habits, settings, as_written
        self._fixed_scale, self._parameters = fixed_scale, parameters
        self._on_gradients = on_gradients
        self._neutral_factor = _NEUTRAL_FACTORS[settings.rounding_variant]
        self._kept = habits.stepping_scalers if as_written or settings.scaler != "off" else []
        if as_written and not self._kept:
            self._kept = habits.scalers
        self._factor = 1.0
        self._added: AddedScaler | None = None
        if not as_written and not self._kept:
            self._factor = (settings.loss_scale or 1) / fixed_scale
            if settings.scaler == "dynamic":
                self._added = AddedScaler("cuda" if is_real(settings.gpu) else "cpu")
        if settings.remedy == UNSCALE_FIRST:
            self._added = AddedScaler("cuda" if is_real(settings.gpu) else "cpu")
            with unobserved():
                self._added.load_state_dict(habits.scalers[0].state_dict())
            self._kept, self._as_written = [], False
        self._in_backward = False
        self._hidden: list[list[tuple[torch.Tensor, Any]]] = []
        self.begin_step()

    def adjust_scalers(self) -> None:
        """Lasts until the snapshot is restored."""
        if self._as_written:
            return
        for scaler in self._habits.scalers:
            scaler._enabled = scaler in self._kept
        if self._settings.scaler == "static":
            self.set_scale(self._settings.loss_scale or self._fixed_scale)
            for scaler in self._kept:
                scaler.set_growth_factor(1.0)
                scaler.set_backoff_factor(1.0)

    def set_scale(self, scale: float) -> None:
        with unobserved():
            for scaler in self._kept:
                scaler.load_state_dict({**scaler.state_dict(), "scale": scale / self._fixed_scale})
            if self._added:
                self._added.load_state_dict({**self._added.state_dict(), "scale": scale})

    def scale(self) -> float:
        with unobserved():
            added = self._added.get_scale() if self._added else 1
        return self._scale_on_gradients() * self._factor * added

    def begin_step(self) -> None:
        self.updated = False
        """The loop has come to its optimiser, whether that took the step or not."""
        self.loss_given_to_backward = 0.0
        self.scheduled_to_rest = False
        """A schedule gave every update of this step a learning rate of 0."""
        self._spent: set[int] = set()
        self._recorded: dict[int, torch.Tensor | None] = {}
        self._has_gradients = self._stepped = self._overflowed = False
        self._last_scaled: object = None
        self._checks: list[Any] = []

    def end_step(self) -> bool:
        """Returns whether the step was skipped."""
        if self._added and self._checks:
            self._added.update()
        if self._overflowed:
            # A fixed scale has nothing that skips; the GradScaler only stands in for it.
            return self._settings.scaler != "static"
        return bool(self._habits.optimizers) and not self._stepped

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            intercepted(torch.autograd, "backward", self._backward),
            intercepted(GradScaler, "scale", self._scale),
            intercepted(GradScaler, "step", self._scaler_step),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ):
            yield

    def _scale_on_gradients(self) -> float:
        with unobserved():
            return self._fixed_scale * (self._kept[0].get_scale() if self._kept else 1)

    def _scale(self, original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if self._as_written or not scaler.is_enabled():
            return original(scaler, outputs)
        if is_scaled_by(outputs, self._last_scaled):
            return outputs
        scaled = original(scaler, outputs)
        self._last_scaled = getattr(scaled, "grad_fn", None)
        return scaled

    def _backward(self, original: Callable[..., None], tensors: Any, *a: Any, **k: Any) -> None:
        if self._in_backward:  # A checkpoint's, or the same call on its way through a mode.
            return original(tensors, *a, **k)
        losses = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        with unobserved():
            value = sum(float(loss) for loss in losses if loss.numel() == 1)
        self.loss_given_to_backward += value / (self._scale_on_gradients() or 1)
        self._in_backward = True
        try:
            factor = self._factor * self._neutral_factor
            if factor == 1 and not self._added:
                original(tensors, *a, **k)
            else:
                original(self._put_scale_on(losses, factor), *a, **k)
                self._take_scale_off(factor)
        finally:
            self._in_backward = False
        self._record_gradients()
        if self._added and self._overflowed and not self._habits.optimizers:
            self._multiply_gradients(None)  # The only way to skip an update written by hand.
        return None

    def _put_scale_on(self, losses: list[torch.Tensor], factor: float) -> list[torch.Tensor]:
        # Gradients from earlier micro-batches go along, since this pass adds to them.
        with unobserved():
            self._multiply_gradients(factor * (self._added.get_scale() if self._added else 1))
        if factor != 1:
            losses = [loss.to(torch.promote_types(loss.dtype, torch.float32)) for loss in losses]
            losses = [loss * factor for loss in losses]
        return self._added.scale(losses) if self._added else losses

    def _take_scale_off(self, factor: float) -> None:
        if self._added:
            # A scaler unscales once for each optimiser, so each pass gets a stand-in for one.
            check: Any = types.SimpleNamespace(param_groups=[{"params": self._parameters}])
            self._checks.append(check)
            self._added.unscale_(check)
            self._overflowed |= _found_overflow(self._added, check)
        self._multiply_gradients(1 / factor)

    def _multiply_gradients(self, factor: float | None) -> None:
        """With None, clears them."""
        with unobserved():
            for parameter in self._parameters if factor != 1 else ():
                if parameter.grad is not None:
                    parameter.grad.zero_() if factor is None else parameter.grad.mul_(factor)

    def _record_gradients(self) -> None:
        self._has_gradients = True
        with self._without_leftovers():
            self._on_gradients(self._scale_on_gradients())

    @contextlib.contextmanager
    def _without_leftovers(self) -> Iterator[None]:
        """A generator's backward pass adds to its critic's gradients, which nothing then uses."""
        leftovers = []
        with unobserved():
            for each in self._parameters if len(self._habits.optimizers) > 1 else ():
                if id(each) in self._spent:
                    leftovers.append((each, each.grad))
                    each.grad = self._recorded.get(id(each))
                else:
                    self._recorded[id(each)] = None if each.grad is None else each.grad.clone()
        try:
            yield
        finally:
            for parameter, gradient in leftovers:
                parameter.grad = gradient

    def _scaler_step(
        self, original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *a: Any, **k: Any
    ) -> Any:
        self.updated = True
        if not self._has_gradients:  # They come from autograd.grad.
            self._record_gradients()
        result = original(scaler, optimizer, *a, **k)
        self._spent.update(map(id, parameters_of(optimizer)))
        self._overflowed |= scaler.is_enabled() and _found_overflow(scaler, optimizer)
        return result

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        with unobserved():
            rests = all("initial_lr" in each and each["lr"] == 0 for each in optimizer.param_groups)
        self.scheduled_to_rest = rests and (self.scheduled_to_rest or not self._stepped)
        self.updated = self._stepped = True
        if not self._has_gradients:
            self._record_gradients()
        # An optimiser leaves a parameter alone that has no gradient.
        skip = self._added and self._overflowed
        hidden = [(each, each.grad) for each in parameters_of(optimizer)] if skip else []
        self._hidden.append(hidden)
        for parameter, _gradient in hidden:
            parameter.grad = None

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        self._spent.update(map(id, parameters_of(optimizer)))
        for parameter, gradient in self._hidden.pop():
            parameter.grad = gradient


def _found_overflow(scaler: GradScaler, optimizer: Any) -> bool:
    # Also right for a fused optimiser, which is called in any case and skips by itself.
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    with unobserved():
        return any(bool(found) for found in state.get("found_inf_per_device", {}).values())
