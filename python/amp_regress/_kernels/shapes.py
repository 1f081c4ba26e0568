"""The operations that make blocks, or move their elements."""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np
import torch

from amp_regress._kernels.blocks import (
    FLOATS,
    INTEGERS,
    Block,
    Data,
    Pointee,
    as_tensor,
    combined,
    concatenated,
    dtype_of,
    expanded,
    library_of,
)
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.ir import Op
from amp_regress._kernels.suspects import judged


def number(value: float, element: str) -> Data:
    """One that all programs share."""
    if element in INTEGERS:
        return np.array([value]).astype(INTEGERS[element])
    if math.isfinite(value) and abs(value) <= torch.finfo(FLOATS[element]).max:
        return torch.full((1,), value, dtype=FLOATS[element])
    # The watch has to see an infinity being made on purpose. It would take one NaN for a loss.
    rounded = math.copysign(math.inf, value) if math.isfinite(value) else value
    with judged():
        return torch.full((2,), rounded, dtype=FLOATS[element])[:1]


@functools.cache
def _literal(word: str, element: str) -> float:
    word = word.removeprefix("dense<").removesuffix(">")
    if word in ("true", "false"):
        return word == "true"
    if element in INTEGERS:
        return int(word)
    if not word.startswith("0x"):
        return float(word)
    bits = bytearray(int(word, 16).to_bytes(FLOATS[element].itemsize, "little"))
    return float(torch.frombuffer(bits, dtype=FLOATS[element]).tolist()[0])


@handles("arith.constant", "ub.poison")
def _constant(op: Op, frame: Frame) -> Block:
    if op.text.strip() in ("true", "false"):
        return Block(np.array([op.keyword == "true"]), ())
    if op.keyword.startswith("dense<["):
        raise op.unsupported("a constant with several values")
    shape, element, is_pointer = op.type
    pointee = Pointee(dtype_of(op), None)
    word = op.text.rpartition(" : ")[0].split()[-1] if op.name == "arith.constant" else "0"
    element = "i64" if is_pointer else element
    data = op.at_line(number, _literal(word, element), element)
    return Block(data[(..., *[None] * len(shape))], shape, None, pointee if is_pointer else None)


@handles("tt.make_range")
def _range(op: Op, frame: Frame) -> Block:
    start, end = int(op.attributes["start"]), int(op.attributes["end"])
    return Block(np.arange(start, end, dtype=np.int32)[None], op.type.shape)


@handles("tt.splat", "tt.unsplat")
def _splat(op: Op, frame: Frame, value: Block) -> Block:
    shape = op.type.shape if op.name == "tt.splat" else ()
    return value.rearranged(lambda data: data.reshape(len(data), *[1] * len(shape)), shape)


@handles("tt.broadcast")
def _broadcast(op: Op, frame: Frame, value: Block) -> Block:
    return Block(value.data, op.type.shape, value.marks, value.pointee)


@handles("tt.expand_dims")
def _expand_dims(op: Op, frame: Frame, value: Block) -> Block:
    index = (*[slice(None)] * (int(op.attributes["axis"]) + 1), None)
    return value.rearranged(lambda data: data[index], op.type.shape)


@handles("tt.reshape")
def _reshape(op: Op, frame: Frame, value: Block) -> Block:
    shape = op.type.shape
    return value.filled().rearranged(lambda data: data.reshape(len(data), *shape), shape)


@handles("tt.trans")
def _transpose(op: Op, frame: Frame, value: Block) -> Block:
    order = (0, *(int(axis) + 1 for axis in re.findall(r" (\d+)", op.attributes["order"])))

    def move(data: Data) -> Data:
        return data.transpose(order) if isinstance(data, np.ndarray) else data.permute(order)

    return value.rearranged(move, op.type.shape)


def _filled_alike(*blocks: Block) -> list[Block]:
    programs = max(len(block.data) for block in blocks)
    return [block.filled(programs) for block in blocks]


@handles("tt.join")
def _join(op: Op, frame: Frame, *pair: Block) -> Block:
    def stack(*both: Data) -> Data:
        return library_of(both[0]).stack(both, -1)

    return combined(_filled_alike(*pair), stack, (*pair[0].shape, 2))


@handles("tt.split")
def _split(op: Op, frame: Frame, value: Block) -> Sequence[Block]:
    shape = value.shape[:-1]
    first = value.rearranged(lambda data: data[..., 0], shape)
    return first, value.rearranged(lambda data: data[..., -1], shape)


@handles("tt.cat")
def _cat(op: Op, frame: Frame, *pair: Block) -> Block:
    return combined(_filled_alike(*pair), functools.partial(concatenated, 1), op.type.shape)


@handles("tt.gather")
def _gather(op: Op, frame: Frame, *operands: Block) -> Block:
    source, indices = _filled_alike(*operands)
    axis = int(op.attributes["axis"])
    # An index past the end gives some element of the block, and kernels mask such lanes later.
    places = indices.data.astype(np.int64) % source.shape[axis]

    def move(data: Data) -> Data:
        if isinstance(data, np.ndarray):
            return np.take_along_axis(data, places, axis + 1)
        return data.gather(axis + 1, as_tensor(places))

    return source.rearranged(move, indices.shape)


@handles("arith.select")
def select(op: Op, frame: Frame, condition: Block, if_true: Block, if_false: Block) -> Block:
    if condition.data.all():
        return if_true
    if not condition.data.any():
        return if_false
    mask = condition.data[(..., *[None] * (len(if_true.shape) - len(condition.shape)))]

    def choose(a: Data, b: Data) -> Data:
        if isinstance(a, np.ndarray):
            return np.where(mask, a, b)
        return op.at_line(torch.where, as_tensor(mask), a, b)

    return combined((if_true, if_false), choose, if_true.shape)


@handles("tt.histogram")
def _histogram(op: Op, frame: Frame, *operands: Block) -> Block:
    values, *mask = _filled_alike(*operands)
    (bins,), programs = op.type.shape, len(values.data)
    counted = (values.data >= 0) & (values.data < bins) & (mask[0].data if mask else True)
    places = values.data + expanded(np.arange(programs)[:, None] * bins, values.data.shape)
    counts = np.bincount(places[counted], minlength=programs * bins)
    return Block(counts.reshape(programs, bins).astype(np.int32), op.type.shape)
