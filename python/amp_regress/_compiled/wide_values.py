"""The fp32 values of 16-bit tensors that a fused kernel has not written to memory.

Python and autograd have the 16-bit tensor, as in eager mode. A watch sees no rounding until the
value is stored, and then sees a `copy_` at the line that computed it.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from amp_regress._compiled import places
from amp_regress._torch.dispatch import is_held_by_python, over
from amp_regress._torch.tensors import unobserved


def _end_of(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + 1 + sum((size - 1) * stride for size, stride in steps)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a range of memory, each once, in any order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


@dataclasses.dataclass(eq=False)
class WideValue:
    """It stands for a range of one storage, which it does not keep alive."""

    wide: Tensor
    """It is dense, and laid out as that range is."""
    dtype: torch.dtype
    start: int
    memory: "weakref.ref[torch.UntypedStorage]"
    graph: object
    place: places.Place
    is_mutation: bool
    """The memory still holds older values. Otherwise it has these, rounded out of sight."""
    kernel: int = 0
    """How many unfused kernels its graph had run when it was computed."""
    reads: frozenset[int] = frozenset()
    """The buffers from which Inductor would compute it."""
    uses: int = 0
    is_for_backward: bool = False
    """Its compiled function has returned, and only autograd has the tensor."""
    tensors: "list[weakref.ref[Tensor]]" = dataclasses.field(default_factory=list)

    def holds(self, tensor: Tensor) -> bool:
        is_inside = tensor.storage_offset() >= self.start and _end_of(tensor) <= self._end
        return is_inside and tensor.dtype == self.dtype

    def overlaps(self, tensor: Tensor) -> bool:
        is_apart = tensor.storage_offset() >= self._end or _end_of(tensor) <= self.start
        return not is_apart or tensor.dtype != self.dtype

    def seen_as(self, tensor: Tensor) -> Tensor:
        """The fp32 values of a tensor that it holds."""
        if tensor.shape == self.wide.shape and tensor.stride() == self.wide.stride():
            return self.wide
        offset = self.wide.storage_offset() + tensor.storage_offset() - self.start
        return self.wide.as_strided(tensor.shape, tensor.stride(), offset)

    def is_returned(self) -> bool:
        return self.is_mutation or any(map(is_held_by_python, self.tensors))

    def narrow(self) -> Tensor | None:
        if (memory := self.memory()) is None:
            return None
        with unobserved():
            return over(memory, self.dtype, self.start, self.wide.shape, self.wide.stride())

    def fill(self) -> None:
        """For code that reads the memory without an op."""
        if not self.is_mutation and (narrow := self.narrow()) is not None:
            with unobserved():
                narrow.copy_(self.wide)

    @property
    def _end(self) -> int:
        return self.start + self.wide.numel()


class WideValues:
    def __init__(self) -> None:
        self._values: weakref.WeakKeyDictionary[torch.UntypedStorage, list[WideValue]]
        self._values = weakref.WeakKeyDictionary()
        self.mutations: weakref.WeakKeyDictionary[WideValue, None] = weakref.WeakKeyDictionary()
        """In the order of their first change."""
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._numbers, self._count = weakref.WeakKeyDictionary(), itertools.count()

    def number_of(self, tensor: Tensor) -> int:
        """Of its memory. Unlike an address, it is never used again."""
        return self._numbers.setdefault(tensor.untyped_storage(), next(self._count))

    def __bool__(self) -> bool:
        return bool(self._values)

    def __iter__(self) -> Iterator[WideValue]:
        return iter([value for values in self._values.values() for value in values])

    def under(self, tensor: Tensor) -> list[WideValue]:
        """Those that share memory with it."""
        values = self._values.get(tensor.untyped_storage(), ())
        return [value for value in values if value.overlaps(tensor)]

    def add(self, tensor: Tensor, wide: Tensor, graph: object, *, is_mutation: bool) -> WideValue:
        memory, start = tensor.untyped_storage(), int(tensor.storage_offset())
        value = WideValue(
            wide, tensor.dtype, start, weakref.ref(memory), graph, places.here(), is_mutation
        )
        value.tensors.append(weakref.ref(tensor))
        self._values.setdefault(memory, []).append(value)
        if is_mutation:
            self.mutations[value] = None
        return value

    def forget(self, value: WideValue) -> bool:
        """Returns whether it was still waiting to be stored."""
        memory = value.memory()
        if memory is None or value not in (values := self._values.get(memory, [])):
            return False
        values.remove(value)
        if not values:
            del self._values[memory]
        self.mutations.pop(value, None)
        return True

    def store(self, value: WideValue) -> None:
        if self.forget(value) and (narrow := value.narrow()) is not None:
            places.run_at(value.place, lambda: narrow.copy_(value.wide))
