"""Keeps the lanes that a mask discards from raising an alarm.

A kernel computes whole blocks, and drops the unwanted lanes later, in `tl.where` or a masked store.
So a watch judges none of its arithmetic at first, and only says which op gave non-finite values.
Those lanes get a mark, which follows them. If a marked lane is stored, that op is run again, and
this time the watch judges it like any other.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from amp_regress._core.kernels import kernel_body
from amp_regress._kernels.blocks import Array, Block, Data, Shape, as_tensor, greatest, marks_of
from amp_regress._kernels.ir import Op
from amp_regress._torch.tensors import unobserved

Spread = Callable[..., Array]
"""From an array for each operand, the greatest entry that goes into each lane of the result."""

# The greater mark wins. Overflows count down from twice this, so the first of them wins.
_OVERFLOWS = 1 << 29


@contextlib.contextmanager
def judged() -> Iterator[None]:
    body = kernel_body()
    was_provisional, body.is_provisional = body.is_provisional, False
    try:
        yield
    finally:
        body.is_provisional = was_provisional


def _tested(test: Callable[[Array], Array], data: Data) -> Array:
    if isinstance(data, np.ndarray):
        return np.broadcast_to(False, data.shape)
    with unobserved():
        return test((data if data.itemsize >= 4 else data.float()).numpy())


def _nonfinite(data: Data) -> Array:
    return _tested(lambda values: ~np.isfinite(values), data)


@dataclasses.dataclass
class _Suspect:
    op: Op
    function: Callable[..., Data]
    operands: Sequence[Block]
    witness: torch.Tensor | None = None
    """One non-finite element of its result, whose origin the watch knows."""

    def run_again(self) -> None:
        operands = [self._without_spoiled_lanes(block) for block in self.operands]
        with judged():
            result = self.op.at_line(self.function, *operands)
        places = np.argwhere(_nonfinite(result))
        self.witness = result[tuple(map(int, places[0]))] if len(places) else result.new_zeros(())

    @staticmethod
    def _without_spoiled_lanes(block: Block) -> Data:
        if block.marks is None or isinstance(block.data, np.ndarray):
            return block.data
        spoiled = (block.marks > 0) & _nonfinite(block.data)
        return torch.where(as_tensor(spoiled), block.data.new_ones(1), block.data)


class Suspects:
    """Those of one batch of programs."""

    def __init__(self) -> None:
        self._body = kernel_body()
        self._by_mark: dict[int, _Suspect] = {}

    def compute(
        self,
        op: Op,
        function: Callable[..., Data],
        operands: Sequence[Block],
        shape: Shape,
        spread: Spread = greatest,
        has_poles: bool = False,
    ) -> Block:
        """`has_poles` is for functions like exp, whose infinity may end as the right limit."""
        self._body.saw_nonfinite = False
        data = op.at_line(function, *[block.data for block in operands])
        marks = None
        for block in operands:
            if block.marks is not None:
                marks = np.broadcast_to(spread(*map(marks_of, operands)), data.shape)
                break
        if self._body.saw_nonfinite and isinstance(data, torch.Tensor):
            marks = self._marked(_Suspect(op, function, operands), data, marks, spread, has_poles)
        return Block(data, shape, marks)

    def _marked(
        self, suspect: _Suspect, data: Data, marks: Array | None, spread: Spread, has_poles: bool
    ) -> Array | None:
        inputs = [block.data for block in suspect.operands]
        from_finite = _nonfinite(data) & ~spread(*map(_nonfinite, inputs))
        undefined = _tested(np.isnan, data)
        if undefined.any():
            undefined &= ~spread(*(_tested(np.isnan, each) for each in inputs))
            undefined &= True if marks is None else marks == 0
        if not from_finite.any() and not undefined.any():
            return marks
        mild = len(self._by_mark) + 1
        mark = mild if has_poles and data.itemsize >= 4 else 2 * _OVERFLOWS - mild
        self._by_mark[mild] = self._by_mark[mark] = suspect
        new = np.where(from_finite, np.int32(mark), undefined * np.int32(mild))
        return new if marks is None else np.maximum(marks, new)

    def confirm(self, op: Op, values: Data, marks: Array | None) -> Data:
        """For lanes that `op` is about to store. An overflow counts even if they are finite."""
        if marks is None or not marks.any():
            return values
        spoiled = _nonfinite(values) & (marks > 0)
        for mark in np.unique(marks[spoiled | (marks > _OVERFLOWS)])[::-1]:
            if (suspect := self._by_mark[int(mark)]).witness is None:
                suspect.run_again()
        if not spoiled.any() or values.itemsize == 1:
            return values
        # The watch takes an op's result to come from its non-finite input of the earliest origin.
        witness = self._by_mark[int(marks[spoiled].max())].witness
        return op.at_line(torch.where, torch.zeros(1, dtype=torch.bool), witness, values)
