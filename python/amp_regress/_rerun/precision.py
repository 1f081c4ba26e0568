"""Runs a loop in another precision than it was written for."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from amp_regress._emulation.placement import placed_like
from amp_regress._keep_in_fp32 import keep_in_fp32
from amp_regress._observe.events import Listener
from amp_regress._observe.model import ModelView
from amp_regress._observe.training_setup import NARROW_NAMES, TrainingSetup
from amp_regress._rerun.batches import map_leaves
from amp_regress._rerun.casts import DisguisedCasts, RedirectedCasts
from amp_regress._rerun.fp8.changes import fp8_changes_for
from amp_regress._rerun.fp8.layers import multiply_in_fp8
from amp_regress._rerun.settings import (
    ADD_AUTOCAST,
    DTYPES,
    FP32_STATE,
    FP32_WEIGHTS,
    KEEP_CASTS,
    NO_AUTOCAST_CACHE,
    Settings,
    device_type,
)
from amp_regress._rerun.weight_jitter import WeightJitter
from amp_regress._torch.autocast import with_dtype
from amp_regress._torch.compiler import keeping_casts
from amp_regress._torch.modes import in_mode
from amp_regress._torch.tensors import unobserved
from amp_regress._torch.tf32 import tf32


class Precision(Listener):
    """What it does to the user's tensors and modules lasts until the snapshot is restored."""

    def __init__(self, setup: TrainingSetup, settings: Settings, as_written: bool) -> None:
        self._setup, self._settings, self._as_written = setup, settings, as_written
        self._dtype = DTYPES[settings.precision]
        if as_written and setup.uses_fp8:
            self._dtype = setup.narrow_dtype or torch.float32
        self._adds_fp8 = settings.precision == "fp8" and not as_written
        self._fp8_changes = fp8_changes_for(settings, setup.uses_fp8)
        self._device = device_type(settings.gpu)
        # Widening takes everything along. Between 16-bit formats, only the loop's main one moves.
        widens = self._dtype is torch.float32
        self._regions = set(NARROW_NAMES) if widens else {setup.autocast_dtype}
        self._casts = set(NARROW_NAMES) if widens else {setup.cast_dtype} - {None}
        if as_written:
            self._regions = self._casts = set()
        self._adds_autocast = not (as_written or widens or setup.narrow_dtype)
        self._adds_autocast |= settings.remedy == ADD_AUTOCAST
        self._jitter = WeightJitter(settings.weights_seed)
        self._mode = RedirectedCasts(self._casts, self._dtype)
        if setup.cast_dtype and setup.checks_dtypes.get(settings.precision):
            self._mode = DisguisedCasts(self._casts, self._dtype, setup.cast_dtype)

    def convert(self, view: ModelView, tensors: Collection[torch.Tensor]) -> None:
        """May be called again, when the view has more modules."""
        for tensor in _convert(tensors, self._casts, self._dtype):
            if isinstance(self._mode, DisguisedCasts):
                self._mode.disguise(tensor)
        trained = {each.dtype for each in view.parameters().values() if each.requires_grad}
        if torch.float16 in trained & self._regions:
            _convert(tensors, {torch.float16}, self._dtype)
        if self._settings.remedy in (FP32_WEIGHTS, ADD_AUTOCAST, FP32_STATE):
            _convert(tensors, NARROW_NAMES, torch.float32)
        self._jitter.apply(view.parameters().values())
        if self._adds_fp8:
            multiply_in_fp8(view.modules.values(), self._device)
        if self._fp8_changes is not None:
            self._fp8_changes.keep_in_bf16(map(view.modules.get, self._settings.bf16_modules))
        for module in map(view.modules.get, self._settings.fp32_modules):
            if module is not None:
                keep_in_fp32(module)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._dtype is torch.float32 and not self._as_written:
                stack.enter_context(tf32(self._settings.precision == "tf32"))
            if self._adds_autocast:
                stack.enter_context(torch.autocast(self._device, self._dtype, cache_enabled=False))
            stack.enter_context(self._jitter.other_dropout())
            if self._fp8_changes is not None:
                stack.enter_context(self._fp8_changes)
            if self._casts:
                stack.enter_context(in_mode(lambda: self._mode))
            if self._settings.remedy == KEEP_CASTS:
                stack.enter_context(keeping_casts())
            if self._settings.remedy == NO_AUTOCAST_CACHE:  # For a region around the whole loop.
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
            yield

    def cast_inputs(self, inputs: Any) -> Any:
        """Call it inside `applied`."""
        return _cast(inputs, self._casts, self._setup.cast_dtype or self._dtype)

    def around_autocast(self, enter: Callable[[], Any], region: torch.autocast) -> Any:
        if self._settings.remedy == NO_AUTOCAST_CACHE:
            entered = enter()
            torch.set_autocast_cache_enabled(False)  # Leaving the region sets it back.
            return entered
        if region.fast_dtype not in self._regions:
            return enter()
        with with_dtype(region, self._dtype):
            return enter()

    def around_backward(self, backward: Callable[[Any], None], losses: Any) -> None:
        with contextlib.ExitStack() as stack:
            if self._adds_autocast:
                stack.enter_context(torch.autocast(self._device, enabled=False))
            backward(losses)


def _cast(value: Any, old: Collection[object], new: torch.dtype) -> Any:
    return map_leaves(
        lambda x: x.to(new) if isinstance(x, torch.Tensor) and x.dtype in old else x, value
    )


def _convert(
    tensors: Iterable[torch.Tensor], old: Collection[object], new: torch.dtype
) -> list[torch.Tensor]:
    converted = []
    with unobserved():
        for tensor in tensors:
            if tensor.dtype in old and tensor.is_leaf and not tensor.is_inference():
                tensor.data = placed_like(tensor, tensor.data.to(new))
                if tensor.grad is not None:
                    tensor.grad = placed_like(tensor, tensor.grad.to(new))
                converted.append(tensor)
    return converted
