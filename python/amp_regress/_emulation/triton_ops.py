"""Opens the custom ops that launch Triton kernels: their bodies run on the GPU, and are watched."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from amp_regress._core.kernels import see_inside
from amp_regress._emulation.placement import placing
from amp_regress._emulation.thread import is_emulating, patches
from amp_regress._torch import custom_ops

_opened: dict[Any, contextlib.ExitStack] = {}


def _may_launch_kernels(function: Any) -> bool:
    """`triton_op` says so. For `custom_op`, the sign is Triton or a kernel in the same file."""
    if (triton := sys.modules.get("triton")) is None or not isinstance(
        function, types.FunctionType
    ):
        return False
    return "wrap_triton" in function.__globals__ or any(
        value is triton or issubclass(type(value), triton.KernelInterface)
        for value in list(function.__globals__.values())
    )


def _call(on_gpu: Any, elsewhere: Any, args: Any, kwargs: Any) -> Any:
    if is_emulating():
        with placing():  # PyTorch suspends a mode inside an op.
            return on_gpu(*args, **kwargs)
    if elsewhere is None:
        raise NotImplementedError("this op has only a CUDA kernel, and this thread emulates no GPU")
    return elsewhere(*args, **kwargs)


def _open(definition: Any) -> None:
    if definition in _opened or not custom_ops.has_body_for_gpus_only(definition):
        return
    if _may_launch_kernels(custom_ops.function_of(definition)):
        see_inside(custom_ops.name_of(definition))
        _opened[definition] = contextlib.ExitStack()
        _opened[definition].enter_context(custom_ops.gpu_body_on_cpu(definition, _call))


@contextlib.contextmanager
def _all_open() -> Iterator[None]:
    try:
        for definition in custom_ops.definitions():
            _open(definition)
        yield
    finally:
        while _opened:
            _opened.popitem()[1].close()


patches.meanwhile(_all_open)


@patches.wrap("torch._library.custom_ops.CustomOpDef.register_kernel")
def _register(
    original: Callable[..., Any], definition: Any, device_types: Any, fn: Any = None
) -> Any:
    def register(body: Any) -> Any:
        result = original(definition, device_types, body)
        _open(definition)
        return result

    return register if fn is None else register(fn)
