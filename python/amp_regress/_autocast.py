"""Makes CUDA's autocast act on CPU tensors.

The two devices share one switch. CUDA's answers the queries, and the CPU's does the casts, which
under emulation follow CUDA's policy.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from amp_regress import _patches, _switched_off, _unsupported
from amp_regress._errors import UnsupportedError

_DEVICES = ("cuda", "cpu")
_set_enabled = torch.set_autocast_enabled
_set_dtype = torch.set_autocast_dtype


def _is_in_a_switched_off_region() -> bool:
    torch.autocast_increment_nesting()
    is_in_a_region = torch.autocast_decrement_nesting() > 0
    # An autocast gains this attribute when it is entered.
    return is_in_a_region and any(hasattr(made, "prev") for made in _switched_off.wanted)


@contextlib.contextmanager
def shared_switch(outermost: bool) -> Iterator[None]:
    before = {
        device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in _DEVICES
    }
    enabled, dtype = next((state for state in before.values() if state[0]), before["cuda"])
    if outermost and not enabled and _is_in_a_switched_off_region():
        raise UnsupportedError(
            "this is inside an autocast that PyTorch switched off for want of a GPU. "
            "Enter emulate() first, and autocast inside it."
        )
    for device in _DEVICES:
        _set_enabled(device, enabled)
        _set_dtype(device, dtype)
    try:
        yield
    finally:
        for device, (enabled, dtype) in before.items():
            _set_enabled(device, enabled)
            _set_dtype(device, dtype)


@_patches.wrap(torch, "set_autocast_enabled", "set_autocast_dtype")
def _set_both(original: Callable[..., None], *args: Any) -> None:
    *named, value = args
    for device in _DEVICES if not named or named[0] in _DEVICES else named:
        original(device, value)


_patches.replace(
    torch,
    set_autocast_cpu_dtype=lambda dtype: torch.set_autocast_dtype("cpu", dtype),
    set_autocast_cpu_enabled=lambda enabled: torch.set_autocast_enabled("cpu", enabled),
    set_autocast_gpu_dtype=lambda dtype: torch.set_autocast_dtype("cuda", dtype),
)


@contextlib.contextmanager
def _switched_on_again() -> Iterator[None]:
    revived = list(_switched_off.wanted.items())
    for made, settings in revived:
        # A scaler keeps its scale from one emulation to the next.
        if isinstance(made, GradScaler) and not hasattr(made, "_scale"):
            GradScaler.__init__(made, "cpu", **settings)
            made._device = "cuda"
        made._enabled = True
    try:
        yield
    finally:
        for made, _ in revived:
            made._enabled = False


def _check_age(made: Any, kind: str) -> None:
    if made in _switched_off.unknown:
        raise UnsupportedError(
            f"this {kind} was made before amp_regress was loaded, and without a GPU "
            "PyTorch switches it off and forgets whether it was meant to be on. Make it inside "
            "emulate(), or after `from amp_regress import emulate`."
        )


def _checked_entry(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def enter(region: Any) -> Any:
        if _patches.emulating():
            _check_age(region, "autocast")
        elif region.device == "cuda" and (region._enabled or region in _switched_off.wanted):
            _unsupported.check_thread_has_gpu()
        return original(region)

    return enter


@_patches.wrap(GradScaler, "scale")
def _scale(original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    _check_age(scaler, "GradScaler")
    return original(scaler, outputs)


_patches.meanwhile(_switched_on_again)
_patches.substitute(torch.autocast, "__enter__", _checked_entry)
