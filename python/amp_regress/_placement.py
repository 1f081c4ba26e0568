"""Lets CPU tensors pass for the GPU's: code that asks for "cuda" gets them, and sees "cuda"."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from amp_regress import _patches

_CPU = torch.device("cpu")
_CUDA = torch.device("cuda", 0)


def _names_gpu(device: object) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and _names_gpu(args[0]):
        args = (_CPU, *args[1:])
    return tensor.to(*args, **kwargs)


_TENSOR: Any = torch.Tensor
_HANDLERS: dict[Any, Callable[..., Any]] = {
    _TENSOR.is_cuda.__get__: lambda tensor: tensor.is_cpu,
    _TENSOR.device.__get__: lambda tensor: _CUDA if tensor.is_cpu else tensor.device,
    _TENSOR.cuda: lambda tensor, *_, **__: tensor,
    _TENSOR.to: _to,
}


class _Placement(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _names_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": _CPU}
        return _HANDLERS.get(func, func)(*args, **kwargs)


@contextlib.contextmanager
def on_gpu() -> Iterator[None]:
    if any(isinstance(mode, _Placement) for mode in _get_current_function_mode_stack()):  # type: ignore[no-untyped-call]
        yield
    else:
        with _Placement():
            yield


@_patches.wrap(torch.autograd, "_engine_run_backward")
def _run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch suspends a mode inside `backward()`, where hooks and checkpoint replays need it."""
    with on_gpu():
        return original(*args, **kwargs)
