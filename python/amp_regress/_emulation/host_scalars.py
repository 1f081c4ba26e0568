"""CUDA's arithmetic reads a CPU tensor without dimensions as it reads a number: in fp32.

One on the GPU is first rounded to the other operand's type, where 65,536 becomes fp16's infinity.
"""

import math
from typing import Any

import torch

from amp_regress._core.placement import draws_on_gpu
from amp_regress._torch.tensors import unobserved

_NAMES = ("add", "div", "divide", "mul", "multiply", "sub", "subtract", "true_divide")
# Each with the function that also takes a number first; an op in place has none.
ARITHMETIC: dict[Any, Any] = {
    **{
        getattr(owner, name): getattr(torch, name)
        for owner in (torch, torch.Tensor)
        for name in _NAMES
    },
    **{getattr(torch.Tensor, f"{name}_"): None for name in _NAMES},
}
_NARROW = (torch.float16, torch.bfloat16)


def _as_number(scalar: Any, other: Any) -> float | None:
    is_pair = (
        type(scalar) is torch.Tensor
        and scalar.ndim == 0
        and isinstance(other, torch.Tensor)
        and other.dtype in _NARROW
        and other.ndim > 0
    )
    if not is_pair or scalar.requires_grad or not scalar.is_cpu or scalar.is_complex():
        return None
    if draws_on_gpu(scalar) or not draws_on_gpu(other):
        return None
    with unobserved():  # It is no graph break, and no wait for the GPU.
        number = float(scalar)
    return number if math.isfinite(number) else None  # A watch follows the others as tensors.


def with_scalar_as_number(func: Any, args: Any) -> tuple[Any, Any]:
    """The same call of one of `ARITHMETIC`, or one with a number in place of a host scalar."""
    if len(args) == 2:
        if (number := _as_number(args[1], args[0])) is not None:
            return func, (args[0], number)
        if ARITHMETIC[func] and (number := _as_number(args[0], args[1])) is not None:
            return ARITHMETIC[func], (number, args[1])
    return func, args
