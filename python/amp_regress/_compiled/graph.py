"""Computes the ops of one graph as Inductor's kernels would.

A fused op computes in fp32 and hands that on, whatever casts follow. A value is rounded to its 16
bits only where it goes through memory: into an unfused kernel, or out of the graph.
"""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from amp_regress._compiled import places
from amp_regress._compiled.attention import Attention
from amp_regress._compiled.op_kinds import (
    NARROW,
    STORED_REDUCTIONS,
    Kind,
    base_name,
    flat,
    is_in_place,
    kind_of,
    result_dtypes,
)
from amp_regress._compiled.wide_values import WideValue, WideValues, is_dense
from amp_regress._torch.dispatch import Op, running_node
from amp_regress._torch.tensors import unobserved

_ATEN = torch.ops.aten
# Inductor stores a value that has one use once it needs this many buffers, on a GPU.
_READS_FOR_ONE_USE = 8


@dataclasses.dataclass(frozen=True)
class Switches:
    """Those of Inductor's settings that change what is rounded."""

    keeps_casts: bool
    fuses_attention: bool
    fuses_dropout: bool
    reads_for_reuse: int


def read_from_memory(values: WideValues, tensors: list[Tensor]) -> None:
    """Stores what an op that is not fused with their makers is about to read."""
    for tensor in tensors:
        for value in values.under(tensor):
            _store(values, value, tensor)


def _store(values: WideValues, value: WideValue, reader: Tensor) -> None:
    if value.is_for_backward and running_node() is None:
        values.forget(value)  # Eager code may have changed the tensor since.
        return
    # A watch gives an autograd node the line of the first op that follows it.
    _ATEN.alias.default(reader)
    values.store(value)


def _in_fp32(tensor: Tensor) -> Tensor:
    """An expanded tensor stays so, which keeps the layout of an op's result as in eager mode."""
    if 0 not in tensor.stride():
        return tensor.float()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    distinct = [size if stride else min(size, 1) for size, stride in steps]
    return tensor.as_strided(distinct, tensor.stride()).float().expand(tensor.shape)


def _widened(given: Any, wide: dict[int, Tensor]) -> Any:
    """`wide` has each 16-bit tensor's fp32 values, by its id."""
    if isinstance(given, tuple | list):
        return [_widened(each, wide) for each in given]
    if isinstance(given, torch.dtype) and given in NARROW:
        return torch.float32
    return wide.get(id(given), given)


class Graph:
    """A compiled function's ops between two graph breaks, or the backward pass of those."""

    def __init__(
        self, values: WideValues, switches: Switches, *, is_backward: bool = False
    ) -> None:
        self._values, self.switches, self.is_backward = values, switches, is_backward
        self._kernels = 0
        self._attention: Attention | None = None
        # For the choice of an attention pattern: by memory, how a query has come about.
        self._heads: weakref.WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, ...]]]
        self._heads = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, str | None]
        self._copies = weakref.WeakKeyDictionary()

    @functools.cached_property
    def backward(self) -> "Graph":
        if self.is_backward:
            return self
        return Graph(self._values, self.switches, is_backward=True)

    def pause(self) -> None:
        """Other code is about to run, which must find each change in place in memory."""
        self._break_off_attention()
        for value in list(self._values.mutations):
            self._values.store(value)

    def run(self, op: Op, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        kind = kind_of(op)
        if kind is Kind.SHAPE:
            return op(*args, **kwargs)
        if kind is Kind.VIEW:
            return self._view(op, args, kwargs)
        if base_name(op) == "native_dropout" and not self.switches.fuses_dropout:
            kind = Kind.KERNEL
        if (attention := self._attention) is not None:
            if attention.ends_with(op, args):
                self._attention = None
                read_from_memory(self._values, tensors)
                self._kernels += 1
                return op(*args)
            if kind is not Kind.KERNEL and attention.takes(op, args):
                return self._fused(op, args, kwargs, tensors, attention)
            if kind is Kind.KERNEL or is_in_place(op) or attention.concerns(tensors):
                self._break_off_attention()
        if kind in (Kind.KERNEL, Kind.SYNC):
            return self._unfused(op, args, kwargs, tensors)
        if self.switches.keeps_casts or not self._is_changed_by_fusion(op, kwargs, tensors):
            read_from_memory(self._values, tensors)
            result = op(*args, **kwargs)
        else:
            result = self._fused(op, args, kwargs, tensors)
        if op is _ATEN.clone.default and args[0].ndim == 4:
            self._copies[result.untyped_storage()] = "heads" if self._is_by_head(args[0]) else None
        return result

    def _is_changed_by_fusion(self, op: Op, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
        narrow = [tensor for tensor in tensors if tensor.dtype in NARROW]
        if any(tensor.numel() == 0 for tensor in tensors):
            return False
        if kind_of(op) is Kind.MOVE:
            return any(map(self._values.under, narrow))
        # Whole numbers are rounded by their cast, as on Inductor's CPU backend.
        is_cast = kwargs.get("dtype") in NARROW and any(x.is_floating_point() for x in tensors)
        return bool(narrow) or is_cast

    def _view(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for view in flat(result):
            for value in self._values.under(view):
                value.tensors.append(weakref.ref(view))
        swaps_heads = (op is _ATEN.transpose.int and {args[1] % 4, args[2] % 4} == {1, 2}) or (
            op is _ATEN.permute.default and list(args[1]) == [0, 2, 1, 3]
        )
        if swaps_heads and result.ndim == 4:
            self._heads.setdefault(result.untyped_storage(), set()).add(result.stride()[1:])
        return result

    def _is_by_head(self, query: Tensor) -> bool:
        return query.stride()[-3:] in self._heads.get(query.untyped_storage(), ())

    def _unfused(self, op: Op, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        read_from_memory(self._values, tensors)
        self._kernels += 1
        if op is _ATEN.bmm.default and self._may_be_attention(*args):
            query = args[0]
            origin = "heads" if self._is_by_head(query) else "plain"
            if patterns := Attention.patterns_for(
                self._copies.get(query.untyped_storage(), origin)
            ):
                return self._begin_attention(query, args[1], patterns)
        return op(*args, **kwargs)

    def _may_be_attention(self, query: Tensor, key: Tensor) -> bool:
        is_allowed = self.switches.fuses_attention and query.dtype == key.dtype in NARROW
        is_forward = not self.is_backward or torch.is_grad_enabled()
        return is_allowed and is_forward and query.numel() * key.numel() > 0

    def _begin_attention(self, query: Tensor, key: Tensor, patterns: set[str]) -> Tensor:
        try:
            wide = _ATEN.bmm.dtype(query, key, torch.float32)
        except NotImplementedError:  # The host has no such kernel.
            wide = torch.bmm(query.float(), key.float())
        scores = self._narrowed(wide, query.dtype, frozenset())
        [value] = self._values.under(scores)

        def multiply() -> None:
            narrow = value.narrow()
            assert narrow is not None
            wide.copy_(torch.bmm(query, key, out=narrow))

        def round_scores() -> None:
            if value.place is place:  # No op has changed it in place.
                self._values.forget(value)
            places.run_at(place, multiply)

        place = value.place
        self._attention = Attention(patterns, [scores], round_scores)
        return scores

    def _break_off_attention(self) -> None:
        attention, self._attention = self._attention, None
        if attention is not None:
            attention.break_off()
            for tensor in attention.tensors:
                for value in self._values.under(tensor):
                    value.fill()

    def _is_inlined(self, value: WideValue) -> bool:
        """Whether a fused op computes the value anew, and does not load it."""
        if value.graph is not self:
            # The backward pass computes the forward pass's fused values again.
            is_forwards = isinstance(value.graph, Graph) and not value.graph.is_backward
            return self.is_backward and is_forwards
        limit = self.switches.reads_for_reuse if value.uses else _READS_FOR_ONE_USE
        return value.kernel == self._kernels or len(value.reads) <= limit

    def _value_of(self, tensor: Tensor) -> WideValue | None:
        found = None
        for value in self._values.under(tensor):
            if value.holds(tensor) and self._is_inlined(value):
                found = value
            else:
                _store(self._values, value, tensor)
        return found

    def _fused(
        self,
        op: Op,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        attention: Attention | None = None,
    ) -> Any:
        targets = flat(args[0]) if is_in_place(op) else []
        dtypes = [] if targets else result_dtypes(op, args, kwargs)
        if dtypes is None:
            self._break_off_attention()
            return self._unfused(op, args, kwargs, tensors)
        # Inductor fuses the ops of a list tensor by tensor.
        is_list = bool(args) and isinstance(args[0], list)
        for tensor in tensors if targets else ():  # One operand may have another's value stored.
            self._value_of(tensor)
        found = {id(x): self._value_of(x) for x in tensors if x.dtype in NARROW}
        gives_narrow = any(each in NARROW for each in (*dtypes, *(x.dtype for x in targets)))
        if not gives_narrow and not any(found.values()) and attention is None:
            return op(*args, **kwargs)

        reads: set[int] = set()
        for tensor in tensors[: 1 if is_list else None]:
            value = found.get(id(tensor))
            reads |= value.reads if value else {self._values.number_of(tensor)}
        for value in filter(None, found.values()):
            value.uses += 1
        wide: dict[int, Tensor] = {}
        for target in targets if base_name(op) == "copy" else ():
            if target.dtype in NARROW and found[id(target)] is None:
                wide[id(target)] = torch.empty_like(target, dtype=torch.float32)

        for tensor in tensors:
            if tensor.dtype in NARROW and id(tensor) not in wide:
                value = found[id(tensor)]
                wide[id(tensor)] = value.seen_as(tensor) if value else _in_fp32(tensor)
        wide_args = _widened(args, wide)
        wide_kwargs = {name: _widened(given, wide) for name, given in kwargs.items()}
        if base_name(op) in ("_softmax", "_log_softmax"):
            wide_args[2] = False  # `half_to_float` takes only a 16-bit input.
        wide_result = op(*wide_args, **wide_kwargs)
        if targets:
            for target in targets:
                if target.dtype in NARROW:
                    self._note_change(target, wide[id(target)], found[id(target)], frozenset(reads))
            result = None if wide_result is None else args[0]
        elif base_name(op) in STORED_REDUCTIONS:
            result = wide_result.to(dtypes[0])
        else:
            parts = [
                self._narrowed(each, dtype, frozenset(reads))
                if dtype in NARROW and each is not None
                else each
                for each, dtype in zip(flat(wide_result), dtypes, strict=True)
            ]
            result = parts[0] if isinstance(wide_result, Tensor) else type(wide_result)(parts)
        if attention is not None:
            attention.note(op, wide_args, wide_kwargs, wide_result, result)
        return result

    def _narrowed(self, wide: Tensor, dtype: torch.dtype, reads: frozenset[int]) -> Tensor:
        if wide.numel() == 0 or not is_dense(wide):
            return wide.to(dtype)
        narrow = wide.new_empty_strided(wide.shape, wide.stride(), dtype=dtype)
        with unobserved():
            narrow.copy_(wide)
        value = self._values.add(narrow, wide, self, is_mutation=False)
        value.kernel, value.reads = self._kernels, reads
        return narrow

    def _note_change(
        self, target: Tensor, wide: Tensor, value: WideValue | None, reads: frozenset[int]
    ) -> None:
        if value is None:
            if not is_dense(target) or self._values.under(target):
                read_from_memory(self._values, [target])
                target.copy_(wide)
                return
            value = self._values.add(target, wide, self, is_mutation=True)
        value.graph, value.place = self, places.here()
        value.kernel, value.reads, value.uses = self._kernels, value.reads | reads, 0
        value.fill()
