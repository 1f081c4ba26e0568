"""NVIDIA's library of mathematical functions, with the accuracy of PyTorch's on the CPU."""

import functools
import math
import re
from collections.abc import Callable

import numpy as np
import torch
from torch import special

from amp_regress._kernels.blocks import INTEGERS, Array, Block, Data, as_tensor, dtype_of
from amp_regress._kernels.floats import fused_multiply_add, reinterpreted, to_integer
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.integers import high_product, unsigned
from amp_regress._kernels.ir import Op

Function = Callable[..., Data]


def _in_fp64(function: Function) -> Function:
    return lambda *operands: function(*(each.double() for each in operands)).to(operands[0].dtype)


def _round_half_away(x: Data) -> Data:
    whole = x.trunc()
    return torch.where((x - whole).abs() >= 0.5, whole + x.sign(), whole)


def _cube_root(x: Data) -> Data:
    return x.abs().pow(1 / 3).copysign(x)


def _bits(values: Array) -> Array:
    """The lowest first, along a new last axis."""
    places = np.arange(8 * values.itemsize, dtype=unsigned(values).dtype)
    return (unsigned(values)[..., None] >> places) & 1


def _leading_zeros(bits: Array) -> Array:
    return np.where(bits.any(-1), bits[..., ::-1].argmax(-1), bits.shape[-1])


def _reversed_bits(values: Array) -> Array:
    bits = _bits(values)[..., ::-1]
    return (bits << np.arange(bits.shape[-1], dtype=bits.dtype)).sum(-1)


_SAME_NAME = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp
    exp2 expm1 floor fmax fmin fmod hypot lgamma log log10 log1p log2 nextafter pow rsqrt signbit
    sin sinh sqrt tan tanh trunc"""
_ON_FLOATS: dict[str, Function] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("add", "fadd", "dadd"), torch.add),
    **dict.fromkeys(("sub", "fsub", "dsub"), torch.sub),
    **dict.fromkeys(("mul", "fmul", "dmul"), torch.mul),
    **dict.fromkeys(("fdiv", "ddiv", "fdivide"), torch.div),
    **dict.fromkeys(("frcp", "drcp"), torch.reciprocal),
    **dict.fromkeys(("fsqrt", "dsqrt"), torch.sqrt),
    **dict.fromkeys(("rint", "nearbyint", "llrint"), torch.round),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("finite", "isfinited"), torch.isfinite),
    **dict.fromkeys(("isinf", "isinfd"), torch.isinf),
    **dict.fromkeys(("isnan", "isnand"), torch.isnan),
    **dict.fromkeys(("ldexp", "scalbn"), _in_fp64(lambda x, n: x * n.exp2())),
    "cbrt": _in_fp64(_cube_root),
    "cospi": _in_fp64(lambda x: (math.pi * x.fmod(2)).cos()),
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "double2float": torch.Tensor.float,
    "erfcinv": _in_fp64(lambda x: -special.ndtri(x / 2) / math.sqrt(2)),
    "erfcx": special.erfcx,
    "exp10": _in_fp64(lambda x: 10**x),
    "fabs": torch.abs,
    "fdim": lambda x, y: (x - y).clamp(min=0),
    "fma": fused_multiply_add,
    "frsqrt": torch.rsqrt,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "powi": _in_fp64(torch.pow),
    "rcbrt": _in_fp64(lambda x: 1 / _cube_root(x)),
    "rhypot": _in_fp64(lambda x, y: 1 / torch.hypot(x, y)),
    "saturate": lambda x: x.nan_to_num(0.0).clamp(0, 1),
    "signbitd": torch.signbit,
    "sinpi": _in_fp64(lambda x: (math.pi * x.fmod(2)).sin()),
}
_ON_INTEGERS: dict[str, Function] = {
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("brev", "brevll"), _reversed_bits),
    **dict.fromkeys(("clz", "clzll"), lambda x: _leading_zeros(_bits(x))),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: (_bits(x).argmax(-1) + 1) * (x != 0)),
    **dict.fromkeys(("mulhi", "mul64hi"), high_product),
    **dict.fromkeys(("umulhi", "umul64hi"), lambda x, y: high_product(unsigned(x), unsigned(y))),
    **dict.fromkeys(("popc", "popcll"), lambda x: _bits(x).sum(-1)),
}
_ROUNDINGS = {"rn": torch.round, "rz": torch.trunc, "rd": torch.floor, "ru": torch.ceil}


@functools.lru_cache(maxsize=1024)
def _function_of(op: Op) -> Function:
    symbol, element = op.strings[-1], op.type.element
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name in _ON_INTEGERS:
        return lambda *operands: _ON_INTEGERS[name](*operands).astype(INTEGERS[element])
    if "_as_" in name:
        return functools.partial(reinterpreted, dtype=dtype_of(op))
    if cast := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_(r[nzdu])", name):
        return lambda x: to_integer(_ROUNDINGS[cast[2]](x), element, is_signed=not cast[1])
    name = name.removesuffix("_rn")
    function = _ON_FLOATS.get(name) or _ON_FLOATS.get(name.removesuffix("f"))
    if function is None:
        raise op.unsupported(f"the external function {symbol}")

    def compute(*operands: Data) -> Data:
        result = function(*map(as_tensor, operands))
        return to_integer(result, element) if element in INTEGERS else result

    return compute


@handles("tt.extern_elementwise")
def _call(op: Op, frame: Frame, *operands: Block) -> Block:
    function = _function_of(op)
    return frame.batch.suspects.compute(op, function, operands, op.type.shape, has_poles=True)
