"""Makes CUDA's autocast act on CPU tensors.

The two devices share one switch. CUDA's answers the queries, and the CPU's does the casts, which
under emulation follow CUDA's policy.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp_regress import _patches

_DEVICES = ("cuda", "cpu")
_set_enabled = torch.set_autocast_enabled
_set_dtype = torch.set_autocast_dtype


@contextlib.contextmanager
def shared_switch() -> Iterator[None]:
    before = {
        device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in _DEVICES
    }
    enabled, dtype = next((state for state in before.values() if state[0]), before["cuda"])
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


_patches.replace(torch, "set_autocast_gpu_dtype", lambda to: torch.set_autocast_dtype("cuda", to))
