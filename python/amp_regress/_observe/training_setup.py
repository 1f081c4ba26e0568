"""Finds out how a loop trains, by watching it: its precision, its optimisers and its scalers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._compiled.notes import inductor_calls
from amp_regress._core import diagnosis
from amp_regress._observe.events import Call, Listener, Update
from amp_regress._observe.model import ModelView
from amp_regress._observe.observer import Observer
from amp_regress._observe.steps import FunctionSteps
from amp_regress._torch.autocast import is_enabled, is_in_a_region
from amp_regress._torch.modules import is_convolution
from amp_regress._torch.tf32 import allows_tf32

Item = TypeVar("Item")

NARROW_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass
class TrainingSetup:
    called_model: bool = False
    called_backward: bool = False
    updated: bool = False
    updates_by_hand: bool = False
    calls_per_step: int = 1
    autocast_dtype: torch.dtype | None = None
    switches_autocast_off: bool = False
    """It calls the model under `autocast(enabled=False)`."""
    cast_dtype: torch.dtype | None = None
    """The 16-bit dtype that its modules give without autocast."""
    allows_tf32: bool = False
    uses_fp8: bool = False
    optimizers: list[Optimizer] = field(default_factory=list)
    scalers: list[GradScaler] = field(default_factory=list)
    """Those that are enabled."""
    stepping_scalers: list[GradScaler] = field(default_factory=list)
    """Those that step an optimiser."""
    scales_twice: bool = False
    overflows_at_fixed_scale: bool = False
    checks_dtypes: dict[str, bool] = field(default_factory=dict)
    """For each other precision that was tried: whether the loop refuses that one's dtype."""
    earlier_compiled_calls: int = field(default_factory=inductor_calls)

    @property
    def has_compiled_code(self) -> bool:
        return inductor_calls() > self.earlier_compiled_calls

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        return self.autocast_dtype or self.cast_dtype

    def note_products(self, watch: diagnosis.Watch) -> None:
        """A module may cast on the way in and out, so that only its ops show a 16-bit dtype."""
        self.uses_fp8 |= watch.has_fp8_products()
        self.allows_tf32 |= not self.called_model and allows_tf32(in_convolutions=False)
        for dtype, name in NARROW_NAMES.items():
            if name == watch.narrow_dtype() and self.autocast_dtype is None:
                self.cast_dtype = dtype


@contextlib.contextmanager
def noting(setup: TrainingSetup, view: ModelView) -> Iterator[None]:
    """Fills in `setup` from the calls of a step function meanwhile."""
    watch = diagnosis.Watch()
    watch.name_tensors(view.state(()))
    # Only the dtypes matter here. A watch's third step has no fp32 shadow, which doubles the work.
    for step in range(3):
        watch.begin_step(step)
    try:
        with Observer([SetupListener(setup, view)], FunctionSteps(), view):
            yield
    finally:
        watch.stop()
        setup.note_products(watch)
        setup.updates_by_hand = watch.has_updated_weights() and not setup.updated


class SetupListener(Listener):
    """Fills in a `TrainingSetup`."""

    def __init__(self, setup: TrainingSetup, view: ModelView) -> None:
        self._setup, self._view = setup, view

    def on_autocast(self, region: torch.autocast) -> None:
        setup = self._setup
        if is_enabled(region) and region.fast_dtype in NARROW_NAMES:
            setup.autocast_dtype, setup.cast_dtype = setup.autocast_dtype or region.fast_dtype, None

    def on_module(self, name: str) -> None:
        setup = self._setup
        if not setup.called_model:
            setup.called_model = True
            setup.switches_autocast_off = is_in_a_region() and setup.autocast_dtype is None
            setup.allows_tf32 = allows_tf32(any(map(is_convolution, self._view.modules.values())))

    def after_module(self, name: str, call: Call, output: Any) -> None:
        for value in () if self._setup.narrow_dtype else (*call.args, output):
            if isinstance(value, torch.Tensor) and value.dtype in NARROW_NAMES:
                self._setup.cast_dtype = value.dtype
                return

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        _note(self._setup.scalers, scaler)
        self._setup.scales_twice |= scaled_before is not None

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        self._setup.called_backward = True

    def on_scaler_step(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        self._setup.updated = True
        _note(self._setup.optimizers, optimizer)
        if scaler.is_enabled():
            _note(self._setup.stepping_scalers, scaler)

    def on_update(self, update: Update) -> None:
        self._setup.updated = True
        _note(self._setup.optimizers, update.optimizer)


def _note(items: list[Item], item: Item) -> None:
    if all(item is not each for each in items):
        items.append(item)
