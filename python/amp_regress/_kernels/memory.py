"""Pointers, loads, stores and atomics. Every access is checked against its argument's storage."""

import dataclasses
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from amp_regress._kernels.blocks import (
    Array,
    Block,
    Data,
    Memory,
    Pointee,
    as_tensor,
    concatenated,
    dtype_of,
    expanded,
    picked,
)
from amp_regress._kernels.floats import reinterpreted
from amp_regress._kernels.frames import Frame, handles
from amp_regress._kernels.integers import signed, unsigned
from amp_regress._kernels.ir import Op
from amp_regress._kernels.shapes import select
from amp_regress._kernels.suspects import judged
from amp_regress._torch.tensors import is_plain_tensor


@handles("tt.addptr")
def _add(op: Op, frame: Frame, pointer: Block, offset: Block) -> Block:
    return Block(pointer.data + signed(offset.data), pointer.shape, None, pointer.pointee)


def _counted_in(op: Op, dtype: torch.dtype, in_bytes: Array, shape: Any, memory: Any) -> Block:
    if (in_bytes % dtype.itemsize).any():
        raise op.unsupported(f"a pointer to {dtype} that is not aligned")
    return Block(in_bytes // dtype.itemsize, shape, None, Pointee(dtype, memory))


@handles("tt.bitcast", "arith.bitcast")
def _bitcast(op: Op, frame: Frame, value: Block) -> Block:
    if value.pointee is None:
        return Block(reinterpreted(value.data, dtype_of(op)), value.shape, value.marks)
    in_bytes = value.data * value.pointee.dtype.itemsize
    return _counted_in(op, dtype_of(op), in_bytes, value.shape, value.pointee.memory)


@handles("tt.ptr_to_int")
def _to_address(op: Op, frame: Frame, pointer: Block) -> Block:
    assert pointer.pointee is not None
    return Block(pointer.as_address().data * pointer.pointee.dtype.itemsize, pointer.shape)


@handles("tt.int_to_ptr")
def _from_address(op: Op, frame: Frame, address: Block) -> Block:
    return _counted_in(op, dtype_of(op), address.data, address.shape, None)


@dataclasses.dataclass
class _Access:
    """Some lanes of an access, which fall in one storage."""

    window: torch.Tensor
    """Just the part that they span, since a watch reads all that an op is given."""
    places: Array
    lanes: Array | slice

    def read(self, lanes: Array | slice = slice(None)) -> Data:
        values = self.window.index_select(0, as_tensor(self.places[lanes]))
        return values if values.is_floating_point() else values.numpy()

    def write(self, values: Data, lanes: Array | slice = slice(None)) -> None:
        self.window.index_put_((as_tensor(self.places[lanes]),), as_tensor(values))


def _accesses(op: Op, frame: Frame, pointee: Pointee | None, offsets: Array) -> list[_Access]:
    assert pointee is not None
    size = pointee.dtype.itemsize
    if pointee.memory is not None:
        return [_access(op, pointee.memory, pointee.dtype, offsets, slice(None))]
    accesses, left = [], np.arange(len(offsets))
    while len(left):
        memory = _memory_at(op, frame, int(offsets[left[0]]) * size)
        inner = offsets[left] - memory.storage.data_ptr() // size
        is_inside = (inner >= 0) & (inner * size < memory.storage.nbytes())
        accesses.append(_access(op, memory, pointee.dtype, inner[is_inside], left[is_inside]))
        left = left[~is_inside]
    return accesses


def _access(op: Op, memory: Memory, dtype: torch.dtype, offsets: Array, lanes: Any) -> _Access:
    low, high = int(offsets.min()), int(offsets.max())
    size, start = memory.storage.nbytes() // dtype.itemsize, memory.start // dtype.itemsize
    if low < 0 or high >= size:
        raise op.fail(
            IndexError,
            f"{_verb(op)} out of bounds: element {(low if low < 0 else high) - start:,} of "
            f"`{memory.name}`, whose memory holds elements {-start:,} to {size - start - 1:,}",
        )
    return _Access(memory.as_row(dtype)[low : high + 1], offsets - low, lanes)


def _verb(op: Op) -> str:
    return "reads" if op.name == "tt.load" else "writes"


def _memory_at(op: Op, frame: Frame, address: int) -> Memory:
    """A kernel may read addresses from a table, and so reach tensors that it was not given."""

    def candidates() -> Iterator[Memory]:
        yield from frame.batch.memories
        for each in gc.get_objects():
            is_tensor = type(each) in (torch.Tensor, torch.nn.Parameter) and is_plain_tensor(each)
            if is_tensor and each.is_cpu and not each.is_nested:
                yield Memory("a table of addresses", each.untyped_storage(), 0)

    for memory in candidates():
        if 0 <= address - memory.storage.data_ptr() < memory.storage.nbytes():
            if not any(memory is known for known in frame.batch.memories):
                frame.batch.memories.append(memory)
            return memory
    raise op.fail(IndexError, f"{_verb(op)} out of bounds: no tensor has the address {address:#x}")


def _in_lane_order(parts: Sequence[tuple[Any, Data]]) -> Data:
    if len(parts) == 1 and isinstance(parts[0][0], slice):
        return parts[0][1]
    order = np.argsort(np.concatenate([lanes for lanes, _ in parts]))
    return picked(concatenated(0, *(values for _, values in parts)), order)


def _zeros(pointer: Block) -> Block:
    assert pointer.pointee is not None
    zero = torch.zeros([1] * pointer.data.ndim, dtype=pointer.pointee.dtype)
    return Block(zero if zero.is_floating_point() else zero.numpy(), pointer.shape)


@handles("tt.load")
def _load(
    op: Op, frame: Frame, pointer: Block, mask: Block | None = None, other: Block | None = None
) -> Block:
    if mask is not None and not mask.data.any():
        return other or _zeros(pointer)
    offsets = pointer.data
    if mask is not None and not mask.data.all():
        offsets, is_live = np.broadcast_arrays(offsets, mask.data)
        offsets = np.where(is_live, offsets, offsets.flat[is_live.argmax()])
    accesses = _accesses(op, frame, pointer.pointee, offsets.reshape(-1))
    values = _in_lane_order([(each.lanes, op.at_line(each.read)) for each in accesses])
    loaded = Block(values.reshape(offsets.shape), pointer.shape)
    if offsets is pointer.data or mask is None:
        return loaded
    return select(op, frame, mask, loaded, other or _zeros(pointer))


class _Writers:
    """The lanes that a mask lets through, in a row."""

    def __init__(self, op: Op, frame: Frame, mask: Block | None, sizes: tuple[int, ...]) -> None:
        self._op, self._frame, self.sizes = op, frame, sizes
        self.lanes = None
        if mask is not None and not mask.data.all():
            self.lanes = np.flatnonzero(expanded(mask.data, sizes))

    def of(self, data: Data) -> Data:
        row = expanded(data, self.sizes).reshape(-1)
        return row if self.lanes is None else picked(row, self.lanes)

    def values(self, block: Block) -> Data:
        marks = None if block.marks is None else self.of(block.marks)
        return self._frame.batch.suspects.confirm(self._op, self.of(block.data), marks)

    def accesses(self, pointer: Block) -> list[_Access]:
        return _accesses(self._op, self._frame, pointer.pointee, self.of(pointer.data))


def _part(values: Data, lanes: Array | slice) -> Data:
    return values if isinstance(lanes, slice) else picked(values, lanes)


@handles("tt.store")
def _store(
    op: Op, frame: Frame, pointer: Block, value: Block, mask: Block | None = None
) -> Sequence[Block]:
    if mask is None or mask.data.any():
        sizes = np.broadcast_shapes(*(each.data.shape for each in (pointer, value, mask or value)))
        writers = _Writers(op, frame, mask, sizes)
        accesses, values = writers.accesses(pointer), writers.values(value)
        frame.batch.changes += 1
        with judged():
            for access in accesses:
                op.at_line(access.write, _part(values, access.lanes))
    return ()


_UPDATES: dict[str, Any] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": np.maximum,
    "umin": np.minimum,
    "fadd": torch.add,
    "exch": lambda old, new: new,
}


def _swapped_if_equal(old: Data, expected: Data, new: Data) -> Data:
    if isinstance(old, np.ndarray):
        return np.where(old == expected, new, old)
    return torch.where(old == expected, new, old)


def _turns(places: Array) -> Iterator[Array]:
    """Groups of lanes, in order, in which no two have the same place."""
    order = np.argsort(places, kind="stable")
    ranks = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    return (order[ranks == rank] for rank in range(ranks.max() + 1))


def _update_all_at_once(kind: str, access: _Access, values: Data) -> None:
    """For an atomic whose old values nobody reads."""
    if kind == "fadd":
        access.window.index_add_(0, as_tensor(access.places), values)
        return
    _, first, groups = np.unique(access.places, return_index=True, return_inverse=True)
    totals, read = access.read(first), unsigned if kind.startswith("u") else signed
    _UPDATES[kind].at(read(totals), groups, read(values))
    access.write(totals, first)


def _update_in_turns(
    update: Callable[..., Data], frame: Frame, access: _Access, operands: Sequence[Data]
) -> Data:
    olds = []
    for lanes in _turns(access.places):
        old = access.read(lanes)
        new = update(old, *(picked(each, lanes) for each in operands))
        frame.batch.changes += bool((new != old).any())
        access.write(new, lanes)
        olds.append((lanes, old))
    return _in_lane_order(olds)


@handles("tt.atomic_rmw", "tt.atomic_cas")
def _atomic(op: Op, frame: Frame, pointer: Block, *operands: Block) -> Block:
    kind, mask = op.keyword, None
    if op.name == "tt.atomic_cas":
        kind = "cas"
    elif kind not in _UPDATES:
        raise op.unsupported(f"the atomic operation {kind}")
    elif len(operands) == 2:
        mask, operands = operands[1], operands[:1]
    if mask is not None and not mask.data.any():
        return _zeros(pointer)

    def update(old: Data, *new: Data) -> Data:
        if kind.startswith("u"):
            return _UPDATES[kind](unsigned(old), unsigned(new[0])).view(old.dtype)
        return _UPDATES.get(kind, _swapped_if_equal)(old, *new)

    writers = _Writers(op, frame, mask, (frame.programs, *pointer.shape))
    accesses, values = writers.accesses(pointer), list(map(writers.values, operands))
    olds = []
    with judged():
        for access in accesses:
            own = [_part(each, access.lanes) for each in values]
            if op.is_used or kind in ("cas", "exch"):
                olds.append(
                    (access.lanes, op.at_line(_update_in_turns, update, frame, access, own))
                )
            else:
                op.at_line(_update_all_at_once, kind, access, *own)
                frame.batch.changes += 1
    if not op.is_used:
        return _zeros(pointer)
    old = _in_lane_order(olds)
    if writers.lanes is None or mask is None:
        return Block(old.reshape(writers.sizes), pointer.shape)
    nearest = np.searchsorted(writers.lanes, np.arange(np.prod(writers.sizes)))
    whole = picked(old, nearest.clip(max=len(old) - 1)).reshape(writers.sizes)
    return select(op, frame, mask, Block(whole, pointer.shape), _zeros(pointer))
