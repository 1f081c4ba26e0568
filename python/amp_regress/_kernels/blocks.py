"""A value of a kernel, in each program of a batch.

Floats are tensors, so that their arithmetic passes the op hook. Integers, masks and addresses are
NumPy arrays: most of a kernel's operations are on those, and nothing has to watch them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from amp_regress._kernels.ir import Op
from amp_regress._torch.tensors import unobserved

Array: TypeAlias = np.ndarray[Any, Any]
Data = Any
"""An array or a tensor."""
Shape = tuple[int, ...]

FLOATS = {
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
INTEGERS = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES = FLOATS | {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}


@dataclasses.dataclass(frozen=True)
class Memory:
    """The storage behind an argument."""

    name: str
    storage: torch.UntypedStorage
    start: int
    """The argument's first byte in it."""
    _views: dict[torch.dtype, torch.Tensor] = dataclasses.field(default_factory=dict, compare=False)

    def as_row(self, dtype: torch.dtype) -> torch.Tensor:
        """All of it. Autograd does not hear of writes to this, as it does not of a kernel's."""
        if dtype not in self._views:
            with unobserved():
                length = self.storage.nbytes() // dtype.itemsize
                empty = torch.zeros(0, dtype=dtype)
                self._views[dtype] = empty.set_(self.storage, 0, (length,), (1,))
        return self._views[dtype]


@dataclasses.dataclass(frozen=True)
class Pointee:
    """What a pointer counts. Without a memory it counts from address 0."""

    dtype: torch.dtype
    memory: Memory | None


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    data: Data
    """The programs, then the axes of `shape`. Along an axis of length 1 all values are alike."""
    shape: Shape
    marks: Array | None = None
    """For each element of `data`, the number of the `Suspects` entry that spoiled it, or 0."""
    pointee: Pointee | None = None

    def rearranged(self, move: Callable[[Data], Data], shape: Shape) -> "Block":
        marks = None if self.marks is None else move(self.marks)
        return Block(move(self.data), shape, marks, self.pointee)

    def filled(self, programs: int | None = None) -> "Block":
        """With every axis at its full length."""
        sizes = (programs or len(self.data), *self.shape)
        return self.rearranged(lambda data: expanded(data, sizes), self.shape)

    def of_programs(self, rows: Array) -> "Block":
        if len(self.data) == 1:
            return self
        return self.rearranged(lambda data: picked(data, rows), self.shape)

    def as_address(self) -> "Block":
        """The same pointer, counted from address 0."""
        assert self.pointee is not None
        dtype, memory = self.pointee.dtype, self.pointee.memory
        start = memory.storage.data_ptr() // dtype.itemsize if memory else 0
        return Block(self.data + start, self.shape, None, Pointee(dtype, None))


def dtype_of(op: Op) -> torch.dtype:
    if op.type.element not in DTYPES:
        raise op.unsupported(f"the type {op.type.element}")
    return DTYPES[op.type.element]


def library_of(data: Data) -> Any:
    return np if isinstance(data, np.ndarray) else torch


def as_tensor(data: Data) -> torch.Tensor:
    if isinstance(data, torch.Tensor):
        return data
    return torch.from_numpy(np.require(data, requirements=("C", "W")))


def expanded(data: Data, sizes: Shape) -> Data:
    return data if data.shape == sizes else library_of(data).broadcast_to(data, sizes)


def picked(data: Data, rows: Array) -> Data:
    return data[rows] if isinstance(data, np.ndarray) else data[as_tensor(rows)]


def combined(blocks: Sequence[Block], join: Callable[..., Data], shape: Shape) -> Block:
    """`join` gets the blocks' data, and may only move their elements."""
    if any(block.pointee != blocks[0].pointee for block in blocks):
        blocks = [block.as_address() for block in blocks]
    data, marks = join(*(block.data for block in blocks)), None
    if any(block.marks is not None for block in blocks):
        marks = join(*map(marks_of, blocks))
    return Block(data, shape, marks, blocks[0].pointee)


def marks_of(block: Block) -> Array:
    if block.marks is None:
        return np.broadcast_to(np.int32(0), block.data.shape)
    return block.marks


def concatenated(axis: int, *parts: Data) -> Data:
    return library_of(parts[0]).concatenate(parts, axis)


def merged(parts: Sequence[tuple[Array, Sequence[Block]]]) -> list[Block]:
    """Joins the values of programs that went different ways. Each part has its programs' rows."""
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))

    def join(*all_data: Data) -> Data:
        sizes = np.broadcast_shapes(*(data.shape[1:] for data in all_data))
        pairs = zip(parts, all_data, strict=True)
        whole = [expanded(data, (len(rows), *sizes)) for (rows, _), data in pairs]
        return picked(concatenated(0, *whole), order)

    values = zip(*(blocks for _, blocks in parts), strict=True)
    return [combined(blocks, join, blocks[0].shape) for blocks in values]


def greatest(*arrays: Array) -> Array:
    return functools.reduce(np.maximum, arrays)
