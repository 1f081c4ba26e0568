"""`torch.cuda.FloatTensor` and its like, which older code makes its tensors with."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from amp_regress._emulation.thread import is_whole_command, patches

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _GpuType(type):
    is_cuda = True
    on_host: Any

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.on_host, name)

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.on_host(*args).cuda(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


@functools.cache
def _in_place_of(real: type) -> type:
    name = real.__name__
    return _GpuType(name, (), {"on_host": getattr(torch, name), "__module__": "torch.cuda"})


for _kind in _KINDS:
    patches.substitute(f"torch.cuda.{_kind}Tensor", _in_place_of)


@patches.wrap("torch.set_default_tensor_type")
def _set_default(original: Callable[..., None], t: Any) -> None:
    name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
    original(name.replace("torch.cuda.", "torch."))
    if is_whole_command():
        torch.set_default_device("cuda" if "cuda" in name else None)
