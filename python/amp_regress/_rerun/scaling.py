"""Runs a loop with another loss scaling than it was written with."""

import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from amp_regress._core import checks
from amp_regress._observe.events import Listener, UnobservedScaler, Update
from amp_regress._observe.model import parameters_of
from amp_regress._observe.training_setup import TrainingSetup
from amp_regress._rerun.settings import (
    HOLD_SCHEDULE,
    UNSCALE_FIRST,
    UNSCALE_ONCE,
    Settings,
    is_real,
)
from amp_regress._torch.scalers import found_overflow, scale_of, set_enabled
from amp_regress._torch.tensors import unobserved, values_of


class Scaling(Listener):
    """The loop's own GradScaler is adjusted where it has one, so that its calls keep their order.

    Otherwise a scale is put on and taken off within each backward pass, and the loop's clipping and
    accumulation see the gradients that they were written for.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        settings: Settings,
        as_written: bool,
        fixed_scale: float,
        parameters: Sequence[torch.Tensor],
        expects_scaler: bool = False,
    ) -> None:
        """With `expects_scaler`, a scaler that steps an optimiser has yet to join `setup`."""
        self._setup, self._settings, self.is_as_written = setup, settings, as_written
        self._fixed_scale, self._parameters = fixed_scale, parameters
        self._neutral_factor = checks.neutral_factor(settings.rounding_variant)
        keeps_own = (expects_scaler or bool(setup.stepping_scalers)) and (
            as_written or settings.scaler != "off"
        )
        self._kept = setup.stepping_scalers if keeps_own else setup.scalers if as_written else []
        self._factor = 1.0
        self._added: UnobservedScaler | None = None
        device = "cuda" if is_real(settings.gpu) else "cpu"
        if not as_written and not keeps_own:
            self._factor = (settings.loss_scale or 1) / fixed_scale
            if settings.scaler == "dynamic":
                self._added = UnobservedScaler(device)
        # Both have the same effect: the gradients are unscaled as the backward pass ends.
        self._replaces_scaler = settings.remedy in (UNSCALE_FIRST, UNSCALE_ONCE)
        if self._replaces_scaler:
            self._added = UnobservedScaler(device)
            self._kept, self.is_as_written = [], False
        self._hidden: dict[object, list[tuple[torch.Tensor, Any]]] = {}
        # Elsewhere the factor may be a weight, or be made up for by the learning rate.
        self._may_stay_on = setup.overflows_at_fixed_scale and self._factor != 1
        self._norms: dict[int, float] = {}
        self._overflowed = self._has_just_skipped = False
        self._checks: list[Any] = []

    def adjust(self, scaler: GradScaler) -> None:
        """For each of the loop's own. It lasts until the snapshot is restored."""
        if self.is_as_written:
            return
        if self._added and self._replaces_scaler and scaler.is_enabled():
            with unobserved():
                self._added.load_state_dict(scaler.state_dict())
        set_enabled(scaler, scaler in self._kept)
        if self._settings.scaler == "static" and scaler in self._kept:
            self.set_scale(self._settings.loss_scale or self._fixed_scale)
            scaler.set_growth_factor(1.0)
            scaler.set_backoff_factor(1.0)

    def set_scale(self, scale: float) -> None:
        with unobserved():
            for scaler in self._kept:
                scaler.load_state_dict({**scaler.state_dict(), "scale": scale / self._fixed_scale})
            if self._added:
                self._added.load_state_dict({**self._added.state_dict(), "scale": scale})

    def scale(self) -> float:
        """Inside the backward pass."""
        return self.scale_on_gradients() * self.own_factor()

    @property
    def is_dynamic(self) -> bool:
        return self._settings.scaler in ("dynamic", "double")

    def own_factor(self) -> float:
        """The part of the scale that is put on and taken off here."""
        return self._factor * self._added_scale()

    def scale_on_gradients(self) -> float:
        """As the loop finds them after the backward pass."""
        return self._fixed_scale * (scale_of(self._kept[0]) if self._kept else 1)

    def end_step(self) -> bool | None:
        """Returns whether a scaler skipped the step, or None if none found an overflow."""
        if self._added and self._checks:
            self._added.update()
        overflowed, self._overflowed, self._checks = self._overflowed, False, []
        # A fixed scale has nothing that skips; the GradScaler only stands in for it.
        return self._settings.scaler != "static" if overflowed else None

    def around_scale(self, scale: Callable[[], Any], loss: Any, is_scaled: bool) -> Any:
        return loss if is_scaled and not self.is_as_written else scale()

    def around_backward(self, backward: Callable[[Any], None], losses: Any) -> None:
        factor = self._factor * self._neutral_factor
        if factor == 1 and not self._added:
            backward(losses)
            return
        listed = [losses] if isinstance(losses, torch.Tensor) else list(losses)
        backward(self._put_scale_on(listed, factor))
        self._take_scale_off(factor)

    def around_schedule(self, step: Callable[[], None]) -> None:
        if not (self._settings.remedy == HOLD_SCHEDULE and self._has_just_skipped):
            step()

    def after_backward(self) -> None:
        if self._may_stay_on:
            self._norms = _norms_of(self._parameters)
        if self._added and self._overflowed and not self._setup.optimizers:
            self._multiply_gradients(None)  # The only way to skip an update written by hand.

    def on_update(self, update: Update) -> None:
        if self._may_stay_on:
            self._replace_scale_left_on(parameters_of(update.optimizer))
        # An optimiser leaves a parameter alone that has no gradient.
        if self._added and self._overflowed:
            parameters = parameters_of(update.optimizer)
            self._hidden[update.optimizer] = [(each, each.grad) for each in parameters]
            for parameter in parameters:
                parameter.grad = None

    def after_update(self, update: Update) -> None:
        self._has_just_skipped = update.skipped
        self._overflowed |= self._has_just_skipped
        for parameter, gradient in self._hidden.pop(update.optimizer, ()):
            parameter.grad = gradient

    def _replace_scale_left_on(self, parameters: list[torch.Tensor]) -> None:
        """Some loops never divide their scale out. With another, their optimiser would see that."""
        now = _norms_of(parameters)
        if all(math.isclose(norm, self._norms.get(key, 0)) for key, norm in now.items()):
            with unobserved():
                for gradient in (each.grad for each in parameters if each.grad is not None):
                    gradient.mul_(self._factor)

    def _added_scale(self) -> float:
        return scale_of(self._added) if self._added else 1

    def _put_scale_on(self, losses: list[torch.Tensor], factor: float) -> list[torch.Tensor]:
        # Gradients from earlier micro-batches go along, since this pass adds to them.
        self._multiply_gradients(factor * self._added_scale())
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
            self._overflowed |= found_overflow(self._added, check)
        self._multiply_gradients(1 / factor)

    def _multiply_gradients(self, factor: float | None) -> None:
        """With None, clears them."""
        with unobserved():
            for parameter in self._parameters if factor != 1 else ():
                if parameter.grad is not None:
                    parameter.grad.zero_() if factor is None else parameter.grad.mul_(factor)


def _norms_of(parameters: Sequence[torch.Tensor]) -> dict[int, float]:
    with unobserved():
        gradients = {id(each): each.grad for each in parameters if each.grad is not None}
        return {key: float(values_of(each).float().norm()) for key, each in gradients.items()}
