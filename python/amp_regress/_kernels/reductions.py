"""Reductions and scans. The common ones are one ATen op; others run the kernel's function."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from amp_regress._kernels.blocks import Block, Data, Shape, combined, concatenated, library_of
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.interpreter import run_region
from amp_regress._kernels.ir import ENTRY, Op

_ON_INTEGERS: dict[str, Any] = {
    "arith.addi": np.add,
    "arith.andi": np.bitwise_and,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}
_ON_FLOATS: dict[str, Callable[..., Data]] = {
    "arith.addf": torch.sum,
    "arith.maximumf": torch.amax,
    "arith.maxnumf": torch.amax,
    "arith.minimumf": torch.amin,
    "arith.minnumf": torch.amin,
}


def _plain_step(op: Op, operands: Sequence[Block]) -> str:
    """The name of the one operation that combines two elements, or else ""."""
    block = op.regions[0][ENTRY]
    if len(operands) != 1 or len(block.ops) != 2 or operands[0].data.dtype == np.bool_:
        return ""
    step, end = block.ops
    # PyTorch would sum 16-bit numbers in fp32, and Triton does not.
    is_narrow_sum = step.name == "arith.addf" and operands[0].data.itemsize < 4
    is_plain = sorted(step.operands) == sorted(block.arguments) and end.operands == step.results
    return step.name if is_plain and not is_narrow_sum else ""


def _lane_by_lane(op: Op, frame: Frame, operands: Sequence[Block]) -> list[Block]:
    """Runs the operation's function with each lane as a program of its own."""
    shape = operands[0].shape
    rows = np.repeat(np.arange(frame.programs), math.prod(shape))
    lanes = [
        each.filled(frame.programs).rearranged(lambda x: x.reshape(-1), ()) for each in operands
    ]
    results = run_region(op.regions[0], frame.of_programs(rows), lanes)
    return [
        each.filled(len(rows)).rearranged(lambda x: x.reshape(frame.programs, *shape), shape)
        for each in results
    ]


def _sliced(blocks: Sequence[Block], axis: int, part: slice) -> list[Block]:
    index, shape = (*[slice(None)] * (axis + 1), part), blocks[0].shape
    new_shape = _resized(shape, axis, len(range(shape[axis])[part]))
    return [block.filled().rearranged(lambda data: data[index], new_shape) for block in blocks]


def _resized(shape: Shape, axis: int, *size: int) -> Shape:
    return (*shape[:axis], *size, *shape[axis + 1 :])


@handles("tt.reduce")
def _reduce(op: Op, frame: Frame, *operands: Block) -> Sequence[Block]:
    axis, step = int(op.attributes["axis"]), _plain_step(op, operands)
    shape = _resized(operands[0].shape, axis)
    if step in _ON_INTEGERS or step in _ON_FLOATS:

        def reduce(data: Data) -> Data:
            if step in _ON_FLOATS:
                return _ON_FLOATS[step](data, axis + 1)
            return _ON_INTEGERS[step].reduce(data, axis + 1, data.dtype)

        result = frame.batch.suspects.compute(
            op, reduce, [operands[0].filled()], shape, lambda marks: marks.max(axis + 1)
        )
        # These two pass over a NaN, which PyTorch's do not.
        if not (step.endswith("numf") and result.data.isnan().numpy().any()):
            return [result]
    blocks: Sequence[Block] = operands
    while blocks[0].shape[axis] > 1:
        even, odd = (_sliced(blocks, axis, slice(start, None, 2)) for start in (0, 1))
        blocks = _lane_by_lane(op, frame, even + odd)
    return [block.rearranged(lambda data: data.squeeze(axis + 1), shape) for block in blocks]


@handles("tt.scan")
def _scan(op: Op, frame: Frame, *operands: Block) -> Sequence[Block]:
    axis, shape = int(op.attributes["axis"]), operands[0].shape

    def in_order(block: Block) -> Block:
        if op.attributes["reverse"] != "true":
            return block
        return block.rearranged(lambda data: library_of(data).flip(data, (axis + 1,)), shape)

    blocks = [in_order(block.filled()) for block in operands]
    if (step := _plain_step(op, operands)) in _ON_INTEGERS or step == "arith.addf":

        def scan(data: Data) -> Data:
            if step == "arith.addf":
                return data.cumsum(axis + 1)
            return _ON_INTEGERS[step].accumulate(data, axis + 1, data.dtype)

        spread = functools.partial(np.maximum.accumulate, axis=axis + 1)
        return [in_order(frame.batch.suspects.compute(op, scan, blocks, shape, spread))]
    join = functools.partial(concatenated, axis + 1)
    for distance in (2**power for power in range(shape[axis].bit_length() - 1)):
        earlier, later = (
            _sliced(blocks, axis, x) for x in (slice(-distance), slice(distance, None))
        )
        heads = (head.filled(frame.programs) for head in _sliced(blocks, axis, slice(distance)))
        tails = _lane_by_lane(op, frame, earlier + later)
        blocks = [combined(pair, join, shape) for pair in zip(heads, tails, strict=True)]
    return list(map(in_order, blocks))


@handles("tt.map_elementwise")
def _map(op: Op, frame: Frame, *operands: Block) -> Sequence[Block]:
    if op.attributes.get("pack", "1") != "1":
        raise op.unsupported("tl.map_elementwise with pack above 1")
    return _lane_by_lane(op, frame, operands)
