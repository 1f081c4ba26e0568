"""The values of the programs that are at the same place in a kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from amp_regress._kernels.blocks import Array, Block, Memory
from amp_regress._kernels.ir import Kernel
from amp_regress._kernels.suspects import Suspects

Handler = Callable[..., Block | Sequence[Block]]
"""Takes the operation, the frame and the operands, and gives the results."""
_Function = TypeVar("_Function", bound=Callable[..., Any])

handlers: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[_Function], _Function]:
    def register(handler: _Function) -> _Function:
        handlers.update(dict.fromkeys(names, handler))
        return handler

    return register


@dataclasses.dataclass
class Batch:
    """What the frames of one batch of programs share."""

    kernel: Kernel
    capability: tuple[int, int]
    grid: tuple[int, ...]
    memories: list[Memory]
    suspects: Suspects = dataclasses.field(default_factory=Suspects)
    changes: int = 0
    """It rises whenever memory may have changed."""


class Frame(dict[str, Block]):
    """A frame for some of its parent's programs takes their values as it needs them."""

    def __init__(self, batch: Batch, programs: int) -> None:
        super().__init__()
        self.batch = batch
        self.programs = programs
        self._source: tuple[Frame, Array] | None = None

    def of_programs(self, rows: Array) -> "Frame":
        frame = Frame(self.batch, len(rows))
        frame._source = (self, rows)
        return frame

    def __missing__(self, name: str) -> Block:
        if self._source is None:
            raise KeyError(name)
        parent, rows = self._source
        value = self[name] = parent[name].of_programs(rows)
        return value
