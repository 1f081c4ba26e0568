"""Runs a compiled kernel over its grid. It needs an emulation, which computes its products."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from amp_regress._core.kernels import kernel_body
from amp_regress._errors import UnsupportedError
from amp_regress._kernels import assembly, libdevice, memory, reductions  # noqa: F401
from amp_regress._kernels.blocks import DTYPES, Block, Memory, Pointee
from amp_regress._kernels.frames import Batch, Frame
from amp_regress._kernels.front_end import Call, Capability
from amp_regress._kernels.interpreter import run_region
from amp_regress._kernels.shapes import number
from amp_regress._torch.tensors import as_device_code

# Elements in a batch's largest value: enough to hide Python's time, and few enough for the cache.
_BATCH_ELEMENTS = 1 << 18
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


def tensor_of(value: Any) -> torch.Tensor | None:
    """The tensor behind a pointer argument, which `triton.reinterpret` may have wrapped."""
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return tensor if isinstance(tensor, torch.Tensor) else None


def _parameter(call: Call, name: str, value: Any, kind: str) -> Block:
    element = kind.removeprefix("!tt.ptr<").removesuffix(">")
    if element not in DTYPES:
        raise UnsupportedError(f"emulate() cannot pass `{name}`, a {element}, to {call.name}")
    if element == kind:
        return Block(number(value, element), ())
    dtype, tensor = DTYPES[element], tensor_of(value)
    if tensor is None:
        address = value if isinstance(value, int) else value.data_ptr()
        return Block(np.array([address // dtype.itemsize]), (), None, Pointee(dtype, None))
    if not tensor.is_cpu or (tensor.numel() and not tensor.data_ptr()):
        raise UnsupportedError(
            f"emulate() cannot pass `{name}` to {call.name}: it has no memory on the emulated GPU"
        )
    start = int(tensor.storage_offset()) * tensor.itemsize
    pointee = Pointee(dtype, Memory(name, tensor.untyped_storage(), start))
    return Block(np.array([start // dtype.itemsize]), (), None, pointee)


@contextlib.contextmanager
def _in_kernel() -> Iterator[None]:
    body = kernel_body()
    body.is_running = body.is_provisional = True
    try:
        with as_device_code(), np.errstate(all="ignore"):
            yield
    finally:
        body.is_running = body.is_provisional = False


def grid_of(call: Call, grid: Any) -> tuple[int, ...]:
    sizes: Sequence[Any] = grid(call.arguments) if callable(grid) else grid
    full = (*map(int, sizes), 1, 1)[:3]
    if not all(0 <= size <= most for size, most in zip(full, _LARGEST_GRID, strict=True)):
        raise RuntimeError(f"{call.name} has the grid {full}, and CUDA allows {_LARGEST_GRID}")
    return full


def launch(call: Call, grid: tuple[int, ...], capability: Capability) -> None:
    kernel, programs = call.kernel, math.prod(grid)
    step = 1 if kernel.runs_in_order else _BATCH_ELEMENTS // kernel.largest_block or 1
    with _in_kernel():
        pairs = zip(call.parameters, kernel.parameter_types, strict=True)
        parameters = [_parameter(call, name, value, kind) for (name, value), kind in pairs]
        memories = [x.pointee.memory for x in parameters if x.pointee and x.pointee.memory]
        for first in range(0, programs, step):
            numbers = np.arange(first, min(first + step, programs))
            frame = Frame(Batch(kernel, capability, grid, memories), len(numbers))
            for axis, ids in zip("xyz", np.unravel_index(numbers, grid, order="F"), strict=True):
                is_shared = (ids == ids[0]).all()
                frame[axis] = Block((ids[:1] if is_shared else ids).astype(np.int32), ())
            run_region(kernel.body, frame, parameters)
