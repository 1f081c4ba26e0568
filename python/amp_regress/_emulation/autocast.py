"""Lets code for a GPU make and enter CUDA's autocast and its scalers. The core does the casts."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from amp_regress._core.placement import this_thread
from amp_regress._emulation.thread import is_emulating, patches
from amp_regress._emulation.unsupported import check_thread_has_gpu
from amp_regress._errors import UnsupportedError
from amp_regress._torch import switched_off
from amp_regress._torch.autocast import is_enabled, is_in_a_region


class _Thread(threading.local):
    def __init__(self) -> None:
        self.was_in_cuda_autocast: list[bool] = []


_thread = _Thread()


def _is_in_a_switched_off_region() -> bool:
    # An autocast gains this attribute when it is entered.
    return is_in_a_region() and any(hasattr(made, "prev") for made in switched_off.wanted)


@contextlib.contextmanager
def restoring_switches(outermost: bool) -> Iterator[None]:
    before = {
        device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in ("cuda", "cpu")
    }
    if outermost and not any(on for on, _ in before.values()) and _is_in_a_switched_off_region():
        raise UnsupportedError(
            "this is inside an autocast that PyTorch switched off for want of a GPU. "
            "Enter emulate() first, and autocast inside it."
        )
    try:
        yield
    finally:
        for device, (enabled, dtype) in before.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def _check_age(made: Any, kind: str) -> None:
    if made in switched_off.unknown:
        raise UnsupportedError(
            f"this {kind} was made before amp_regress was loaded, and without a GPU "
            "PyTorch switches it off and forgets whether it was meant to be on. Make it inside "
            "emulate(), or after `from amp_regress import emulate`."
        )


@patches.wrap("torch.autocast.__enter__", all_threads=True)
def _enter(original: Callable[..., Any], region: torch.autocast) -> Any:
    if is_emulating():
        _check_age(region, "autocast")
    elif region.device == "cuda" and (is_enabled(region) or region in switched_off.wanted):
        check_thread_has_gpu()
    entered = original(region)
    # Tensors without a device obey the CPU's autocast too, until a region of CUDA's overrules it.
    placement = this_thread()
    _thread.was_in_cuda_autocast.append(placement.is_in_cuda_autocast)
    if region.device == "cuda" or (region.device == "cpu" and is_enabled(region)):
        placement.is_in_cuda_autocast = region.device == "cuda"
    return entered


@patches.wrap("torch.autocast.__exit__", all_threads=True)
def _exit(original: Callable[..., Any], region: torch.autocast, *exception: object) -> Any:
    outer = _thread.was_in_cuda_autocast
    this_thread().is_in_cuda_autocast = outer.pop() if outer else False
    return original(region, *exception)


@patches.wrap("torch.amp.GradScaler.scale")
def _scale(original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    _check_age(scaler, "GradScaler")
    return original(scaler, outputs)


patches.meanwhile(switched_off.switched_on_again)
