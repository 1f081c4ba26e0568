"""Learns how a step function trains, by watching it take one step."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amp_regress._hooks import intercepted, is_scaled_by, module_calls
from amp_regress._settings import NARROW_NAMES
from amp_regress._tf32 import allows_tf32

Item = TypeVar("Item")


@dataclass
class Habits:
    called_model: bool = False
    called_backward: bool = False
    updated: bool = False
    calls_per_step: int = 1
    autocast_dtype: torch.dtype | None = None
    switches_autocast_off: bool = False
    """It calls the model under `autocast(enabled=False)`."""
    cast_dtype: torch.dtype | None = None
    """The 16-bit dtype that its modules give without autocast."""
    allows_tf32: bool = False
    optimizers: list[Optimizer] = field(default_factory=list)
    scalers: list[GradScaler] = field(default_factory=list)
    """Those that are enabled."""
    stepping_scalers: list[GradScaler] = field(default_factory=list)
    """Those that step an optimiser."""
    scales_twice: bool = False
    changes_scaled_gradients: bool = False

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        return self.autocast_dtype or self.cast_dtype


def _note(items: list[Item], item: Item) -> None:
    if all(item is not each for each in items):
        items.append(item)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


@contextlib.contextmanager
def noting(habits: Habits, model: Module) -> Iterator[None]:
    regions: list[torch.autocast] = []
    last_scaled: object = None
    versions: list[tuple[torch.Tensor, int]] = []  # Of the gradients, as backward left them.
    own_modules = set(map(id, model.modules()))
    convolves = any(isinstance(each, torch.nn.modules.conv._ConvNd) for each in model.modules())

    def enter_autocast(original: Callable[..., Any], region: torch.autocast) -> Any:
        regions.append(region)
        if region._enabled and region.fast_dtype in NARROW_NAMES:
            habits.autocast_dtype = habits.autocast_dtype or region.fast_dtype
        return original(region)

    def leave_autocast(original: Callable[..., Any], *args: Any) -> Any:
        del regions[-1:]
        return original(*args)

    def enter_module(_: str) -> None:
        if not habits.called_model:
            habits.called_model = True
            habits.switches_autocast_off = bool(regions) and habits.autocast_dtype is None
            habits.allows_tf32 = allows_tf32(convolves)

    def see_output(module: Module, inputs: tuple[Any, ...], output: Any) -> None:
        for value in (*inputs, output) if id(module) in own_modules else ():
            if isinstance(value, torch.Tensor) and value.dtype in NARROW_NAMES:
                habits.cast_dtype = habits.cast_dtype or value.dtype

    def scale(original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        nonlocal last_scaled
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            _note(habits.scalers, scaler)
            habits.scales_twice |= is_scaled_by(outputs, last_scaled)
            last_scaled = getattr(scaled, "grad_fn", None)
        return scaled

    def scaler_step(
        original: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *a: Any, **k: Any
    ) -> Any:
        update(optimizer)
        if scaler.is_enabled():
            _note(habits.stepping_scalers, scaler)
        return original(scaler, optimizer, *a, **k)

    def update(optimizer: Optimizer, *_: object) -> None:
        habits.updated = True
        _note(habits.optimizers, unwrapped(optimizer))

    def backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        habits.called_backward = True
        original(*args, **kwargs)
        gradients = (parameter.grad for parameter in model.parameters())
        versions[:] = [(each, each._version) for each in gradients if each is not None]

    def unscale(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        habits.changes_scaled_gradients |= any(each._version != old for each, old in versions)
        versions.clear()
        return original(*args, **kwargs)

    with (
        intercepted(torch.autocast, "__enter__", enter_autocast),
        intercepted(torch.autocast, "__exit__", leave_autocast),
        intercepted(GradScaler, "scale", scale),
        intercepted(GradScaler, "step", scaler_step),
        intercepted(GradScaler, "_unscale_grads_", unscale),
        intercepted(torch.autograd, "backward", backward),
        register_optimizer_step_pre_hook(update),
        register_module_forward_hook(see_output),
        module_calls(model, enter_module, lambda: None),
    ):
        try:
            yield
        finally:
            if habits.autocast_dtype:
                habits.cast_dtype = None
