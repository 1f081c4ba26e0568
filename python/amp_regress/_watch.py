"""Finds the first fault of a user's own loop while it runs, and its headroom."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amp_regress._core import diagnosis
from amp_regress._core.diagnosis import Fault, Headroom
from amp_regress._hooks import (
    intercepted,
    is_scaled_by,
    module_calls,
    named_state,
    parameters_of,
    unobserved,
)


class Watch:
    """What `watch` returns. Its findings can be read inside the `with` block, and after it."""

    def __init__(self, model: Module, loss_scale: float = 1.0) -> None:
        require_model(model)
        require_loss_scale(loss_scale)
        self._model = model
        self._fixed_scale = loss_scale
        self._core: diagnosis.Watch | None = None
        self._hooks = contextlib.ExitStack()
        self._thread = 0
        self._step = 0
        self._ran_forward = False
        self._in_scaler_step = False
        self._last_scaled: tuple[object, float] = (None, 1.0)
        self._state_sizes: dict[Optimizer, int] = {}

    @property
    def first_fault(self) -> Fault | None:
        """The first op that made a non-finite value that matters, or None."""
        return self._started().first_fault()

    @property
    def headroom(self) -> Headroom:
        """The ops that came closest to overflow, and the share of gradients that underflowed."""
        return self._started().headroom()

    @property
    def steps(self) -> int:
        """The optimiser steps so far, taken or skipped."""
        return self._step

    def __repr__(self) -> str:
        if self._core is None:
            return "<a watch that has not begun>"
        return str(self.first_fault or f"no fault\n{self.headroom}")

    def __enter__(self) -> "Watch":
        if self._core is not None:
            raise RuntimeError("a watch runs once; call amp_regress.watch(model) for another")
        self._thread = threading.get_ident()
        with contextlib.ExitStack() as hooks:
            core = self._core = diagnosis.Watch()
            hooks.callback(core.stop)
            core.name_tensors(named_state(self._model, ()))
            if self._fixed_scale != 1:
                core.set_loss_scale(self._fixed_scale, False)
            hooks.enter_context(module_calls(self._model, self._enter_module, core.leave_module))
            hooks.enter_context(intercepted(GradScaler, "scale", self._scale))
            hooks.enter_context(intercepted(GradScaler, "step", self._scaler_step))
            hooks.enter_context(intercepted(GradScaler, "update", self._scaler_update))
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_update))
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._last_scaled = (None, 1.0)
        self._state_sizes.clear()
        self._hooks.close()

    def _started(self) -> diagnosis.Watch:
        if self._core is None:
            raise RuntimeError("use it as `with amp_regress.watch(model) as watch:`")
        return self._core

    def _enter_module(self, path: str) -> None:
        self._ran_forward = True
        self._started().enter_module(path)

    def _scale(self, original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, outputs)
        node, earlier_scale = self._last_scaled
        with unobserved():
            scale = scaler.get_scale()
        scale *= earlier_scale if is_scaled_by(outputs, node) else self._fixed_scale
        self._started().set_loss_scale(scale, True)
        scaled = original(scaler, outputs)
        self._last_scaled = (getattr(scaled, "grad_fn", None), scale)
        return scaled

    def _scaler_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, self._in_scaler_step = self._in_scaler_step, args[0].is_enabled()
        try:
            return original(*args, **kwargs)
        finally:
            self._in_scaler_step = outer

    def _scaler_update(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if args[0].is_enabled():
            self._end_step()

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        # An optimiser makes its state during its first step.
        size = len(optimizer.state)
        if threading.get_ident() == self._thread and self._state_sizes.get(optimizer) != size:
            self._state_sizes[optimizer] = size
            self._started().name_tensors(named_state(self._model, self._state_sizes))

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() != self._thread or self._in_scaler_step:
            return
        updated = {id(parameter) for parameter in parameters_of(optimizer)}
        if any(id(parameter) in updated for parameter in self._model.parameters()):
            self._end_step()

    def _end_step(self) -> None:
        # A second optimiser or scaler of the same step ends nothing.
        if self._ran_forward:
            self._ran_forward = False
            self._last_scaled = (None, 1.0)
            self._step += 1
            self._started().begin_step(self._step)


def watch(model: Module, *, loss_scale: float = 1.0) -> Watch:
    """Inside the returned context, every op of this thread is checked, on any device.

    Enter it inside any `emulate`. It changes no result. `loss_scale` is a fixed factor by which the
    loop multiplies its loss without a GradScaler.
    """
    return Watch(model, loss_scale)


def require_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def require_loss_scale(loss_scale: float) -> None:
    if not 0 < loss_scale < math.inf:
        raise ValueError(f"loss_scale must be positive and finite, not {loss_scale}")
