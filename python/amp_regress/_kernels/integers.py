"""Arithmetic on integers and masks. As in the IR, an operation says whether they have a sign."""

import operator
from collections.abc import Callable

import numpy as np

from amp_regress._kernels.blocks import INTEGERS, Array, Block, greatest, marks_of
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.ir import Op

Function = Callable[..., Array]


def signed(values: Array) -> Array:
    return -values.astype(np.int8) if values.dtype == np.bool_ else values


def unsigned(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def as_type(values: Array, dtype: type | np.dtype[np.generic]) -> Array:
    """Keeps the low bits."""
    return (values & 1 if np.dtype(dtype) == np.bool_ else values).astype(dtype, copy=False)


def _reading(read: Function, function: Function) -> Function:
    return lambda *operands: as_type(function(*map(read, operands)), operands[0].dtype)


def _quotient(a: Array, b: Array) -> Array:
    """Toward zero. A division by 0 does not trap on a GPU, and masked lanes do it."""
    divisor = b + (b == 0)
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, divisor)) // divisor)


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, a, np.fmod(a, b + (b == 0)))


def high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (a.astype(f"{a.dtype.kind}8") * b) >> (8 * a.itemsize)
    return ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)


FUNCTIONS: dict[str, Function] = {
    "arith.addi": _reading(signed, np.add),
    "arith.subi": _reading(signed, np.subtract),
    "arith.muli": np.multiply,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.divsi": _reading(signed, _quotient),
    "arith.divui": _reading(unsigned, _quotient),
    "arith.remsi": _reading(signed, _remainder),
    "arith.remui": _reading(unsigned, _remainder),
    "arith.maxsi": _reading(signed, np.maximum),
    "arith.maxui": _reading(unsigned, np.maximum),
    "arith.minsi": _reading(signed, np.minimum),
    "arith.minui": _reading(unsigned, np.minimum),
    "arith.shli": _reading(unsigned, np.left_shift),
    "arith.shrsi": _reading(signed, np.right_shift),
    "arith.shrui": _reading(unsigned, np.right_shift),
    "math.absi": np.abs,
    "tt.mulhiui": _reading(unsigned, high_product),
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@handles(*FUNCTIONS)
def _arithmetic(op: Op, frame: Frame, *operands: Block) -> Block:
    data = FUNCTIONS[op.name](*[block.data for block in operands])
    is_clean = operands[0].marks is None and operands[-1].marks is None
    return Block(data, operands[0].shape, None if is_clean else greatest(*map(marks_of, operands)))


@handles("arith.cmpi")
def _compare(op: Op, frame: Frame, a: Block, b: Block) -> Block:
    read = unsigned if op.keyword.startswith("u") else signed
    return Block(COMPARISONS[op.keyword[-2:]](read(a.data), read(b.data)), a.shape)


@handles("arith.extsi", "arith.extui", "arith.trunci")
def _resize(op: Op, frame: Frame, value: Block) -> Block:
    read = unsigned if op.name == "arith.extui" else signed
    return Block(as_type(read(value.data), INTEGERS[op.type.element]), value.shape, value.marks)
