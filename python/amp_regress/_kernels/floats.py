"""Arithmetic on floats, lane by lane, and the casts to and from them."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from amp_regress._kernels.blocks import INTEGERS, Array, Block, Data, as_tensor, dtype_of
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.integers import COMPARISONS, signed, unsigned
from amp_regress._kernels.ir import Op
from amp_regress._torch.tensors import unobserved

Function = Callable[..., Data]

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fused_multiply_add(a: Data, b: Data, c: Data) -> Data:
    """The wider type holds the product exactly. PyTorch widens 16-bit operands by itself."""
    if a.dtype != torch.float32:
        return torch.addcmul(c, a, b)
    return torch.addcmul(c.double(), a.double(), b.double()).float()


_FUNCTIONS: dict[str, Function] = {
    "arith.addf": torch.add,
    "arith.subf": torch.sub,
    "arith.mulf": torch.mul,
    "arith.negf": torch.neg,
    "arith.maximumf": torch.maximum,
    "arith.minimumf": torch.minimum,
    "arith.maxnumf": torch.fmax,
    "arith.minnumf": torch.fmin,
    "fused.product_plus": fused_multiply_add,
    "fused.product_minus": lambda a, b, c: torch.addcmul(-c, a, b),
    "fused.minus_product": lambda a, b, c: torch.addcmul(c, a, b, value=-1),
    "math.absf": torch.abs,
    "math.ceil": torch.ceil,
    "math.cos": torch.cos,
    "math.erf": torch.erf,
    "math.floor": torch.floor,
    "math.fma": fused_multiply_add,
    "math.sin": torch.sin,
}
_WITH_POLES: dict[str, Function] = {
    "arith.divf": torch.div,
    "arith.remf": torch.fmod,
    "math.exp": torch.exp,
    "math.exp2": torch.exp2,
    "math.log": torch.log,
    "math.log2": torch.log2,
    "math.rsqrt": torch.rsqrt,
    "math.sqrt": torch.sqrt,
    "tt.precise_divf": torch.div,
    "tt.precise_sqrt": torch.sqrt,
}


@handles(*_FUNCTIONS, *_WITH_POLES)
def _arithmetic(op: Op, frame: Frame, *operands: Block) -> Block:
    has_poles = op.name in _WITH_POLES
    function = (_WITH_POLES if has_poles else _FUNCTIONS)[op.name]
    return frame.batch.suspects.compute(
        op, function, operands, operands[0].shape, has_poles=has_poles
    )


@handles("tt.clampf")
def _clamp(op: Op, frame: Frame, *operands: Block) -> Block:
    def ignoring_nan(x: Data, low: Data, high: Data) -> Data:
        return torch.fmin(torch.fmax(x, low), high)

    function = torch.clamp if op.attributes["propagateNan"] == "all" else ignoring_nan
    return frame.batch.suspects.compute(op, function, operands, operands[0].shape)


_OPPOSITES = {"ult": "ge", "ule": "gt", "ugt": "le", "uge": "lt"}


def compare(predicate: str, a: Data, b: Data) -> Data:
    """A predicate that starts with "u" also holds where either is NaN."""
    if predicate in _OPPOSITES:
        return ~COMPARISONS[_OPPOSITES[predicate]](a, b)
    if predicate in ("ord", "uno"):
        return (a.isnan() | b.isnan()) ^ (predicate == "ord")
    if predicate in ("one", "ueq"):
        return ((a < b) | (a > b)) ^ (predicate == "ueq")
    return COMPARISONS[predicate[1:]](a, b)


@handles("arith.cmpf")
def _compare(op: Op, frame: Frame, a: Block, b: Block) -> Block:
    return Block(op.at_line(compare, op.keyword, a.data, b.data).numpy(), a.shape)


def toward_zero(values: Data, dtype: torch.dtype) -> Data:
    rounded = values.to(dtype)
    with unobserved():
        is_too_large = rounded.to(values.dtype).abs() > values.abs()
        rounded.view(_SAME_SIZE[dtype.itemsize]).sub_(is_too_large.to(torch.int8))
    return rounded


def _cast(values: Data, dtype: torch.dtype, truncates: bool, has_fp8: bool) -> Data:
    if dtype.itemsize == 1:
        # Triton's casts saturate, whereas PyTorch's give NaN or infinity.
        limit = torch.finfo(dtype).max
        values = values.float().clamp(-limit, limit)
        if not has_fp8:  # Its software for older cards goes by way of fp16.
            values = toward_zero(values, torch.float16)
    return toward_zero(values, dtype) if truncates else values.to(dtype)


@handles("arith.extf", "arith.truncf", "tt.fp_to_fp")
def _convert(op: Op, frame: Frame, value: Block) -> Block:
    cast = functools.partial(
        _cast,
        dtype=dtype_of(op),
        truncates=op.attributes.get("rounding") == "rtz",
        has_fp8=frame.batch.capability >= (8, 9),
    )
    return frame.batch.suspects.compute(op, cast, [value], value.shape)


@handles("arith.sitofp", "arith.uitofp")
def _from_integer(op: Op, frame: Frame, value: Block) -> Block:
    read, dtype = signed if op.name == "arith.sitofp" else unsigned, dtype_of(op)
    return frame.batch.suspects.compute(
        op, lambda data: as_tensor(read(data)).to(dtype), [value], value.shape
    )


def to_integer(values: Data, element: str, is_signed: bool = True) -> Array:
    """As the card's `cvt`: toward zero, saturating at 16 bits or more, and NaN gives 0."""
    size = max(np.dtype(INTEGERS[element]).itemsize, 2)
    wide = np.dtype(f"{'i' if is_signed else 'u'}{size}")
    lowest, highest = np.iinfo(wide).min, np.iinfo(wide).max
    numbers = np.nan_to_num(values.double().numpy())
    inside = np.clip(numbers, lowest, np.nextafter(float(highest + 1), 0)).astype(wide)
    return np.where(numbers >= highest, wide.type(highest), inside).astype(INTEGERS[element])


@handles("arith.fptosi", "arith.fptoui")
def _to_integer(op: Op, frame: Frame, value: Block) -> Block:
    data = op.at_line(to_integer, value.data, op.type.element, op.name == "arith.fptosi")
    return Block(data, value.shape, value.marks)


def reinterpreted(data: Data, dtype: torch.dtype) -> Data:
    same_bits = as_tensor(data).view(dtype)
    return same_bits if dtype.is_floating_point else same_bits.numpy()
