"""`tl.dot`. Within a kernel, the emulator runs baddbmm as the Tensor Cores' own instruction."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from amp_regress._kernels.blocks import Array, Block, Data, expanded, greatest
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.ir import Op
from amp_regress._torch.tf32 import tf32

Product = Callable[[Data, Data, Data], Data]
"""Gives a @ b + c."""


def rounded_to_tf32(values: Data) -> Data:
    """To the nearest, and ties away from zero."""
    rounded = ((values.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
    return torch.where(values.isnan(), values, rounded)


def _in_own_type(a: Data, b: Data, c: Data) -> Data:
    if a.dtype == c.dtype:
        return torch.baddbmm(c, a, b)
    return torch.baddbmm(c, a, b, out_dtype=c.dtype)


def _in_fp32(a: Data, b: Data, c: Data, as_tf32: bool = False) -> Data:
    with tf32(as_tf32):
        return torch.baddbmm(c.float(), a.float(), b.float()).to(c.dtype)


def _in_fp16(a: Data, b: Data, c: Data) -> Data:
    return _in_own_type(a.half(), b.half(), c)


def _of_integers(a: Data, b: Data, c: Data) -> Data:
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(c.dtype) + c


def _promoting(interval: int, a: Data, b: Data, c: Data) -> Data:
    """Hopper's fp8 sums are short, so `max_num_imprecise_acc` adds them up in fp32."""
    for left, right in zip(a.split(interval, 2), b.split(interval, 1), strict=True):
        c = c + _in_own_type(left, right, torch.zeros_like(c))
    return c


def _in_parts(precision: str, a: Data, b: Data, c: Data) -> Data:
    """Splits fp32 into a sum of narrow numbers, and multiplies those, the smallest first."""

    def parts(rest: Data) -> list[Data]:
        if precision == "tf32x3":
            return [large := rounded_to_tf32(rest), rest - large]
        found = [rest.bfloat16()]
        for _ in range(2):
            rest = rest - found[-1].float()
            found.append(rest.bfloat16())
        return found

    left, right = parts(a), parts(b)
    multiply = functools.partial(_in_fp32, as_tf32=True) if precision == "tf32x3" else _in_own_type
    total = torch.zeros_like(c)
    for i, j in ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1))[0 if precision == "bf16x6" else 3 :]:
        total = multiply(left[i], right[j], total)
    # An infinite operand leaves NaN in its smaller parts.
    return multiply(left[0], right[0], torch.where(total.isnan(), 0.0, total)) + c


def _product_for(op: Op, capability: tuple[int, int], a: Block, c: Block) -> Product:
    dtype, precision = a.data.dtype, op.attributes.get("inputPrecision", "ieee")
    if isinstance(a.data, np.ndarray):
        return _of_integers
    if dtype == torch.float64:
        return _in_own_type
    if capability < (8, 0):  # Triton no longer uses the Tensor Cores of these cards.
        return _in_own_type if dtype == c.data.dtype == torch.float16 else _in_fp32
    if dtype == torch.float32:
        if precision in ("tf32x3", "bf16x3", "bf16x6"):
            return functools.partial(_in_parts, precision)
        if precision not in ("tf32", "ieee"):
            raise op.unsupported(f"tl.dot with input_precision={precision}")
        return functools.partial(_in_fp32, as_tf32=precision == "tf32")
    if dtype.itemsize == 1:
        if capability < (8, 9):
            return _in_fp16
        if c.data.dtype != torch.float32:
            raise op.unsupported("tl.dot with fp8 operands and 16-bit sums")
        interval = int(op.attributes.get("maxNumImpreciseAcc", 0))
        if capability[0] == 9 and interval <= a.shape[-1]:
            return functools.partial(_promoting, max(interval, 32))
    return _in_own_type


def _spread(a: Array, b: Array, c: Array) -> Array:
    return greatest(a.max(-1, keepdims=True), b.max(-2, keepdims=True), c)


@handles("tt.dot")
def _dot(op: Op, frame: Frame, *operands: Block) -> Block:
    product = _product_for(op, frame.batch.capability, operands[0], operands[2])
    programs = max(len(block.data) for block in operands)
    shapes = [block.shape for block in operands]

    def multiply(*all_data: Data) -> Data:
        matrices = (
            expanded(data, (programs, *shape)).reshape(-1, *shape[-2:])
            for data, shape in zip(all_data, shapes, strict=True)
        )
        return product(*matrices).reshape(programs, *shapes[2])

    return frame.batch.suspects.compute(op, multiply, operands, shapes[2], _spread)
