"""Walks a kernel's IR with a batch of programs. Where they branch apart, each group goes alone."""

from collections.abc import Callable, Sequence

import numpy as np

from amp_regress._kernels.blocks import Array, Block, merged
from amp_regress._kernels.frames import Frame, handlers, handles
from amp_regress._kernels.ir import ENTRY, Op, Region

# A loop that changes nothing in this many turns waits for a program that has not run yet.
_LONGEST_WAIT = 100


def run_region(
    region: Region, frame: Frame, arguments: Sequence[Block], label: str = ENTRY
) -> Sequence[Block]:
    """Returns what its last operation yields."""
    block = region[label]
    frame.update(zip(block.arguments, arguments, strict=True))
    for op in block.ops:
        operands = [frame[name] for name in op.operands]
        if (handler := handlers.get(op.name)) is None:
            if not op.is_terminator:
                raise op.unsupported()
            return _jump(op, region, frame, operands) if op.successors else operands
        results = handler(op, frame, *operands)
        if isinstance(results, Block):
            frame[op.results[0]] = results
        else:
            frame.update(zip(op.results, results, strict=True))
        for name in op.last_uses:
            del frame[name]
    return ()


def _jump(op: Op, region: Region, frame: Frame, operands: Sequence[Block]) -> Sequence[Block]:
    """Such jumps come from an early `return`, and never go back."""

    def go_on(way: int, inner: Frame) -> Sequence[Block]:
        label, names = op.successors[way]
        return run_region(region, inner, [inner[name] for name in names], label)

    return go_on(0, frame) if op.name == "cf.br" else _branch(frame, operands[0].data, go_on)


def _branch(
    frame: Frame, condition: Array, go_on: Callable[[int, Frame], Sequence[Block]]
) -> Sequence[Block]:
    if condition.all():
        return go_on(0, frame)
    if not condition.any():
        return go_on(1, frame)
    groups = enumerate((np.flatnonzero(condition), np.flatnonzero(~condition)))
    return merged([(rows, go_on(way, frame.of_programs(rows))) for way, rows in groups])


@handles("scf.if")
def _if(op: Op, frame: Frame, condition: Block) -> Sequence[Block]:
    def go_on(way: int, inner: Frame) -> Sequence[Block]:
        return run_region(op.regions[way], inner, ()) if way < len(op.regions) else ()

    return _branch(frame, condition.data, go_on)


class _Loop:
    """The programs that are still in a loop, and the results of those that have left it."""

    def __init__(self, frame: Frame) -> None:
        self.frame = self._outer = frame
        self._rows = np.arange(frame.programs)
        self._left: list[tuple[Array, Sequence[Block]]] = []

    def keep(self, stays: Array, values: Sequence[Block]) -> Sequence[Block]:
        if stays.all():
            return values
        staying, leaving = np.flatnonzero(stays), np.flatnonzero(~stays)
        self._left.append((self._rows[leaving], [each.of_programs(leaving) for each in values]))
        self._rows = self._rows[staying]
        self.frame = self._outer.of_programs(self._rows)
        return [each.of_programs(staying) for each in values]

    def results(self, values: Sequence[Block]) -> Sequence[Block]:
        return merged([*self._left, (self._rows, values)]) if self._left else values


@handles("scf.for")
def _for(op: Op, frame: Frame, *operands: Block) -> Sequence[Block]:
    start, end, step = (each.data for each in operands[:3])
    index_type, values = start.dtype, list(operands[3:])
    if op.keyword == "unsigned":
        start, end = (each.view(f"u{each.itemsize}") for each in (start, end))
    if ((step <= 0) & (start < end)).any():
        raise op.fail(RuntimeError, "has a loop whose step is not positive, so it never ends")
    index, end, step = np.broadcast_arrays(start.astype(np.int64), end, step)
    loop = _Loop(frame)
    while (stays := index < end).any():
        if not stays.all():
            values = list(loop.keep(stays, values))
            index, end, step = index[stays], end[stays], step[stays]
        counter = Block(index.astype(index_type), ())
        values = list(run_region(op.regions[0], loop.frame, (counter, *values)))
        index = index + step
    return loop.results(values)


@handles("scf.while")
def _while(op: Op, frame: Frame, *start: Block) -> Sequence[Block]:
    loop, idle_turns = _Loop(frame), 0
    values: Sequence[Block] = start
    while idle_turns < _LONGEST_WAIT:
        before, changes = values, frame.batch.changes
        condition, *passed = run_region(op.regions[0], loop.frame, values)
        if not condition.data.any():
            return loop.results(passed)
        kept = loop.keep(condition.data, passed)
        values = run_region(op.regions[1], loop.frame, kept)
        is_idle = changes == frame.batch.changes and all(map(_is_unchanged, before, values))
        idle_turns = idle_turns + 1 if is_idle else 0
    raise op.unsupported("a loop that waits for a later program of its grid")


def _is_unchanged(before: Block, after: Block) -> bool:
    is_array = isinstance(after.data, np.ndarray)
    return before is after or (is_array and np.array_equal(before.data, after.data))


@handles("tt.call")
def _call(op: Op, frame: Frame, *arguments: Block) -> Sequence[Block]:
    inner = Frame(frame.batch, frame.programs)
    inner.update({axis: frame[axis] for axis in "xyz"})
    return run_region(frame.batch.kernel.functions[op.strings[0]], inner, arguments)


@handles("tt.get_program_id")
def _program_id(op: Op, frame: Frame) -> Block:
    return frame[op.keyword]


@handles("tt.get_num_programs")
def _num_programs(op: Op, frame: Frame) -> Block:
    return Block(np.array([frame.batch.grid["xyz".index(op.keyword)]], np.int32), ())


@handles("gpu.barrier", "ttg.barrier", "llvm.intr.assume")
def _nothing(op: Op, frame: Frame, *operands: Block) -> Sequence[Block]:
    return ()


@handles("tt.assert")
def _assert(op: Op, frame: Frame, condition: Block) -> Sequence[Block]:
    if not condition.data.all():
        raise op.fail(RuntimeError, f"triggered a device-side assert: {op.strings[0]}")
    return ()


@handles("tt.print")
def _print(op: Op, frame: Frame, *operands: Block) -> Sequence[Block]:
    columns = [frame[axis] for axis in "xyz"] + list(operands)
    rows = zip(*(each.filled(frame.programs).data.tolist() for each in columns), strict=True)
    for x, y, z, *values in rows:
        print(f"pid ({x}, {y}, {z}){op.strings[0]}{', '.join(map(str, values))}")
    return ()
