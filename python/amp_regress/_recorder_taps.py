"""Calls back once per step, when the gradients are complete and no weight has been updated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

OnUpdate = Callable[[bool], None]
"""Told whether the scaler has withheld the call of the optimiser."""


class _ScalerStep:
    """Stands in for one scaler's `step`, since a skipped step reaches no hook of the optimiser."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler
        self.taps: list[Tap] = []
        self.earlier = vars(scaler).get("step")

    def __call__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        taps = [tap for tap in self.taps if tap.optimizer is optimizer]
        for tap in taps:
            tap.was_called = False
        try:
            if self.earlier is not None:
                result = self.earlier(optimizer, *args, **kwargs)
            else:
                result = type(self.scaler).step(self.scaler, optimizer, *args, **kwargs)
        except BaseException:
            # Left on a fused optimiser, this step's scale would be applied to the next as well.
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)
            raise
        for tap in taps:
            if not tap.was_called:
                tap.on_update(True)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied scaler gets its ordinary method."""
        return getattr, (self.scaler, "step")


class Tap:
    def __init__(
        self, optimizer: Optimizer, scaler: GradScaler | None, on_update: OnUpdate
    ) -> None:
        self.optimizer = optimizer
        self.on_update = on_update
        self.was_called = False
        self._hook = optimizer.register_step_pre_hook(self._before_step)
        self._step: _ScalerStep | None = None
        if scaler is not None:
            step = vars(scaler).get("step")
            self._step = step if isinstance(step, _ScalerStep) else _ScalerStep(scaler)
            self._step.taps.append(self)
            vars(scaler)["step"] = self._step

    def remove(self) -> None:
        self._hook.remove()
        step, self._step = self._step, None
        if step is None:
            return
        step.taps.remove(self)
        attributes, earlier = vars(step.scaler), step.earlier
        if not step.taps and attributes.get("step") is step:
            del attributes["step"]
            if earlier is not None:
                attributes["step"] = earlier

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self.was_called = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self.on_update(False)
            return None
        is_first = True

        def closure_then_callback() -> torch.Tensor | float | None:
            nonlocal is_first
            loss: torch.Tensor | float | None = closure()
            if is_first:  # L-BFGS calls it again, with the weights already moved.
                is_first = False
                self.on_update(False)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_callback, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_callback}
