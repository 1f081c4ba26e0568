"""Torch function modes, and the private functions that ours have to know."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from amp_regress._torch.patches import target

_PRIVATE: Any = torch._C
_RUN_BACKWARD = target("torch.autograd._engine_run_backward")

parse_to: Callable[..., Any] = _PRIVATE._nn._parse_to
"""Reads the arguments of `Tensor.to`."""
original_to: Callable[..., torch.Tensor] = _PRIVATE.TensorBase.to
"""`Tensor.to`, whatever other libraries have wrapped it in."""


def takes_default_device(function: object) -> bool:
    return function in _device_constructors()


def is_active(kind: type[TorchFunctionMode]) -> bool:
    modes = map(_PRIVATE._get_function_stack_at, range(_PRIVATE._len_torch_function_stack()))
    return any(isinstance(mode, kind) for mode in modes)


@contextlib.contextmanager
def without_own_modes() -> Iterator[None]:
    """Leaves the user's modes and tensor subclasses in force."""
    count = _PRIVATE._len_torch_function_stack()
    modes = [_PRIVATE._pop_torch_function_stack() for _ in range(count)][::-1]
    users = [mode for mode in modes if not type(mode).__module__.startswith("amp_regress.")]
    for mode in users:
        _PRIVATE._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in users:
            _PRIVATE._pop_torch_function_stack()
        for mode in modes:
            _PRIVATE._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def in_mode(enter: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """PyTorch suspends a mode inside backward(), where hooks and checkpoint replays need it."""

    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with enter():
            return original(*args, **kwargs)

    with enter(), _RUN_BACKWARD.wrapped(run_backward):
        yield


def is_tracing() -> bool:
    """Whether tensors have only shapes now, as inside `torch.export`."""
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake or torch.compiler.is_exporting()
