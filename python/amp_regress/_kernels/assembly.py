"""Inline PTX, as far as it is plain fp32 arithmetic on one lane."""

import functools
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from amp_regress._kernels.blocks import Block, Data
from amp_regress._kernels.floats import compare, fused_multiply_add
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.ir import Op
from amp_regress._kernels.products import rounded_to_tf32
from amp_regress._kernels.shapes import number

_FUNCTIONS: dict[str, Callable[..., Data]] = {
    "abs.f32": torch.abs,
    "add.f32": torch.add,
    "cos.f32": torch.cos,
    "cvt.rna.tf32.f32": rounded_to_tf32,
    "div.f32": torch.div,
    "ex2.f32": torch.exp2,
    "fma.f32": fused_multiply_add,
    "lg2.f32": torch.log2,
    "max.f32": torch.fmax,
    "min.f32": torch.fmin,
    "mov.b32": lambda x: x,
    "mov.f32": lambda x: x,
    "mul.f32": torch.mul,
    "neg.f32": torch.neg,
    "rcp.f32": torch.reciprocal,
    "rsqrt.f32": torch.rsqrt,
    "selp.f32": lambda a, b, condition: torch.where(condition, a, b),
    "sin.f32": torch.sin,
    "sqrt.f32": torch.sqrt,
    "sub.f32": torch.sub,
    "tanh.f32": torch.tanh,
    **{
        f"setp.{name}.f32": functools.partial(compare, f"o{name}")
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
}
# They choose between the nearest result and one within a few units of its last place.
_ACCURACY = re.compile(r"\.(?:approx|full|rn|ftz)\b")
_INSTRUCTION = re.compile(r"(?:@(!?)(\w+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_REGISTER = re.compile(r"\$\d+|[A-Za-z_]\w*")
_DECIMAL = re.compile(r"-?(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?")


class _Instruction(NamedTuple):
    function: Callable[..., Data]
    target: str
    sources: list[str | float]
    predicate: str | None
    is_negated: bool
    flushes_subnormals: bool


def _source(op: Op, word: str, known: set[str]) -> str | float:
    if word in known:
        return word
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", word):
        return float(struct.unpack(">f", bytes.fromhex(word[2:]))[0])
    if _DECIMAL.fullmatch(word):
        return float(word)
    raise op.unsupported(f"the operand `{word}` in inline assembly")


@functools.lru_cache(maxsize=1024)
def _instructions(op: Op) -> list[_Instruction]:
    text = re.sub(r"[{}]|//.*", " ", re.sub(r"\$\{(\d+)\}", r"$\1", op.strings[0]))
    known = {f"${index + 1}" for index in range(len(op.operands))}
    instructions = []
    for statement in filter(None, map(str.strip, text.split(";"))):
        # Kernels run one after the other here, so there is no earlier grid to wait for.
        if statement.startswith((".reg ", "griddepcontrol.")):
            continue
        parts = _INSTRUCTION.fullmatch(statement)
        assert parts is not None
        negation, predicate, name, operands = parts.groups()
        target, *words = map(str.strip, operands.split(","))
        function = _FUNCTIONS.get(_ACCURACY.sub("", name))
        is_for_one_lane = len(op.results) == 1 and op.attributes["packed_element"] == "1"
        is_fp32 = set(re.findall(r"(?:b?f|i)\d+", op.text.rpartition(" : ")[2])) == {"f32"}
        if not (function and is_for_one_lane and is_fp32 and _REGISTER.fullmatch(target)):
            raise op.unsupported(f"the inline assembly `{' '.join(statement.split())}`")
        sources = [_source(op, word, known) for word in words]
        known.add(target)
        instructions.append(
            _Instruction(function, target, sources, predicate, bool(negation), ".ftz" in name)
        )
    return instructions


def _flushed(x: Data) -> Data:
    if not x.is_floating_point():
        return x
    return torch.where(x.abs() < torch.finfo(torch.float32).tiny, x * 0, x)


def _run(instructions: list[_Instruction], *operands: Data) -> Data:
    registers = {f"${index + 1}": data for index, data in enumerate(operands)}
    for each in instructions:
        sources = [registers[x] if isinstance(x, str) else number(x, "f32") for x in each.sources]
        if each.flushes_subnormals:
            result = _flushed(each.function(*map(_flushed, sources)))
        else:
            result = each.function(*sources)
        if each.predicate is not None and each.target in registers:
            condition = registers[each.predicate] ^ each.is_negated
            result = torch.where(condition, result, registers[each.target])
        registers[each.target] = result
    result = registers["$0"]
    return result.expand(np.broadcast_shapes(result.shape, *(each.shape for each in operands)))


@handles("tt.elementwise_inline_asm")
def _assembly(op: Op, frame: Frame, *operands: Block) -> Block:
    if instructions := _instructions(op):
        run = functools.partial(_run, instructions)
        return frame.batch.suspects.compute(op, run, operands, op.type.shape, has_poles=True)
    if op.is_used:
        raise op.unsupported("the result of inline assembly that writes none")
    return Block(number(0, "i32"), ())
