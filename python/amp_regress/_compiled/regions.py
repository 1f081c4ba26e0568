"""Follows a thread into and out of its compiled functions, and gives each op to its graph."""

import bisect
import contextlib
import dataclasses
import inspect
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp_regress._compiled import notes
from amp_regress._compiled.graph import Graph, Switches, read_from_memory
from amp_regress._compiled.op_kinds import Kind, base_name, kind_of
from amp_regress._compiled.wide_values import WideValues
from amp_regress._torch import dispatch
from amp_regress._torch.compiler import CompiledCall, followed_by
from amp_regress._torch.dispatch import DispatchMode, Op, running_node
from amp_regress._torch.patches import PatchSet
from amp_regress._torch.tensors import plain_tensors, unobserved, without_modes

# Far more graphs than lie between a forward pass and its backward pass.
_HISTORY_LIMIT = 1 << 16
# The emulator takes these whole, and chooses their kernels as CUDA does.
_WHOLE_IN_INFERENCE = (
    "scaled_dot_product_attention",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "dropout",
)


@dataclasses.dataclass
class _Scope:
    """A compiled function that is running. Without a graph, it is code that runs as it is."""

    graph: Graph | None
    node: int | None
    """The autograd node inside which it was called."""
    switches: Switches | None = None
    is_full_graph: bool = False
    disabled: types.FrameType | None = None


def _switches_of(call: CompiledCall) -> Switches:
    is_upcast = call.option("triton.codegen_upcast_to_fp32")
    return Switches(
        keeps_casts=call.option("emulate_precision_casts") or not is_upcast,
        fuses_attention=call.option("pattern_matcher"),
        fuses_dropout=not call.option("fallback_random"),
        reads_for_reuse=call.option("realize_reads_threshold"),
    )


class _Regions:
    """One thread's."""

    def __init__(self) -> None:
        self._values = WideValues()
        self._scopes: list[_Scope] = []
        self._latest: Graph | None = None
        self._history: list[tuple[int, Graph | None]] = []
        """From which autograd node on each graph was the one running."""
        self._has_nodes = False
        self.is_busy = False
        """The ops now are our own."""

    def enter(self, call: CompiledCall) -> Callable[[], None]:
        stack = contextlib.ExitStack()
        scope = self._scope()
        # Dynamo inlines a compiled function into its caller's graph.
        if self.is_busy or (scope is not None and scope.disabled is None):
            return stack.close
        # Only its kernels for the CPU are compiled, and those stand for CUDA's.
        if str(getattr(call.function, "__module__", "")).startswith("bitsandbytes.backends"):
            return stack.close
        notes.note_call(call)
        if call.backend == "inductor":
            switches = _switches_of(call)
            scope = _Scope(Graph(self._values, switches), running_node(), switches)
            scope.is_full_graph = call.is_full_graph
            stack.callback(self._store_results, lambda graph: graph.switches is switches)
            stack.enter_context(self._inside(scope))
            stack.enter_context(_breaks.applied())
            stack.enter_context(_Mode(self))
        return stack.close

    def disable(self, frame: types.FrameType) -> None:
        scope = self._scope()
        if scope is not None and scope.graph and not scope.disabled and not self.is_busy:
            self.break_graph()
            scope.disabled = frame
            self._switch_to(None)

    @contextlib.contextmanager
    def one_kernel(self, operands: Any) -> Iterator[None]:
        if self.is_busy or not (self._scopes or self._has_nodes):
            yield
            return
        with self._inside(_Scope(None, running_node())):
            with self._own_ops():
                read_from_memory(self._values, _with_memory(operands))
            yield

    def latest_values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._values or not dispatch.has_own_memory(tensor):
            return tensor
        with self._own_ops(), unobserved():
            values = (x for x in self._values.under(tensor) if x.holds(tensor))
            return next((each.seen_as(tensor) for each in values), tensor)

    def break_graph(self) -> None:
        if self.is_busy or not dispatch.is_observed():
            return
        scope = self._scope()
        self._switch_to(None)
        if scope is not None and scope.switches is not None and not scope.is_full_graph:
            scope.graph = Graph(self._values, scope.switches)
        self._switch_to(self._graph())

    def run_backward(self, backward: Callable[[], Any]) -> Any:
        if self.is_busy or not self._has_nodes:
            return backward()
        self.break_graph()
        with _Mode(self), _breaks.applied():
            try:
                return backward()
            finally:
                self._switch_to(None)
                self._store_results(lambda graph: graph.is_backward)
                self._switch_to(self._graph())

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list(dispatch.tensors_in((args, kwargs)))
        is_plain = isinstance(op, Op) and all(map(dispatch.has_own_memory, tensors))
        if is_plain and kind_of(op) is Kind.SYNC:
            self.break_graph()
        graph = self._graph() if is_plain else None
        self._switch_to(graph)
        self.is_busy = True
        try:
            if graph is not None:
                return graph.run(op, args, kwargs, tensors)
            if self._values:
                read_from_memory(self._values, _with_memory(tensors))
            return op(*args, **kwargs)
        finally:
            self.is_busy = False
            if not is_plain:
                self._switch_to(self._graph())

    def _scope(self) -> _Scope | None:
        if not self._scopes or (scope := self._scopes[-1]).node != running_node():
            return None
        if scope.disabled is not None:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            if scope.disabled not in frames:
                scope.disabled = None
        return scope

    def _graph(self) -> Graph | None:
        if (scope := self._scope()) is not None:
            return None if scope.disabled else scope.graph
        if (node := running_node()) is None:
            return None
        # A node that stores a parameter's gradient has the highest number that there is.
        later = bisect.bisect_right(self._history, node, key=lambda entry: entry[0])
        forward = self._history[later - 1][1] if later and node < dispatch.next_node() else None
        return forward and forward.backward

    def _switch_to(self, graph: Graph | None) -> None:
        if graph is self._latest:
            return
        latest, self._latest = self._latest, graph
        if latest is not None:
            with self._own_ops():
                latest.pause()
        node = dispatch.next_node()
        if self._history and self._history[-1][0] == node:
            self._history.pop()
        elif latest is not None:
            self._has_nodes = True
        if len(self._history) >= _HISTORY_LIMIT:
            del self._history[: _HISTORY_LIMIT // 2]
        self._history.append((node, graph))

    @contextlib.contextmanager
    def _inside(self, scope: _Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            self._switch_to(scope.graph)
            yield
        finally:
            self._scopes.pop().disabled = None
            self._switch_to(self._graph())

    def _store_results(self, is_over: Callable[[Graph], bool]) -> None:
        """What only autograd holds is no result: Inductor would compute it again, or save it."""
        with self._own_ops():
            for value in self._values:
                assert isinstance(value.graph, Graph)
                if value.is_for_backward or not is_over(value.graph):
                    continue
                if value.is_returned():
                    self._values.store(value)
                else:
                    value.is_for_backward = True

    @contextlib.contextmanager
    def _own_ops(self) -> Iterator[None]:
        was_busy, self.is_busy = self.is_busy, True
        try:
            with plain_tensors():
                yield
        finally:
            self.is_busy = was_busy


def _with_memory(operands: Any) -> list[torch.Tensor]:
    return [each for each in dispatch.tensors_in(operands) if dispatch.has_own_memory(each)]


class _Mode(DispatchMode):
    def __init__(self, regions: _Regions) -> None:
        super().__init__()
        self._regions = regions

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, Op) and any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A subclass comes back with the ops on its inner tensors.
        with without_modes():
            if self._regions.is_busy or not dispatch.is_observed():
                return op(*args, **kwargs)
            if _has_parts(op):
                with self:
                    return dispatch.run_composite(op, args, kwargs)
            return self._regions.run(op, args, kwargs)


def _has_parts(op: Any) -> bool:
    return (
        torch.is_inference_mode_enabled()
        and isinstance(op, Op)
        and base_name(op) not in _WHOLE_IN_INFERENCE
        and dispatch.is_composite(op)
    )


class _Thread(threading.local):
    regions: _Regions | None = None


_thread = _Thread()
_patches = PatchSet()
_breaks = PatchSet()


@contextlib.contextmanager
def as_inductor_computes() -> Iterator[None]:
    """Meanwhile this thread's compiled functions run op by op, with Inductor's roundings."""
    if _thread.regions is not None:
        yield
        return
    _thread.regions = _Regions()
    try:
        with followed_by(_thread.regions), _patches.applied():
            yield
    finally:
        _thread.regions = None


def latest_values_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or its fp32 values if a compiled function has not yet stored those."""
    return _thread.regions.latest_values_of(tensor) if _thread.regions else tensor


def one_kernel(operands: Any) -> contextlib.AbstractContextManager[None]:
    """For ops that stand for one kernel, such as Triton's. Neither pass of theirs is fused."""
    regions = _thread.regions
    return contextlib.nullcontext() if regions is None else regions.one_kernel(operands)


@_patches.wrap("torch.autograd._engine_run_backward")
def _run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    assert _thread.regions is not None
    return _thread.regions.run_backward(lambda: original(*args, **kwargs))


@_breaks.wrap(
    "builtins.print",
    "logging.Logger._log",
    "torch._dynamo.graph_break",
    "torch.optim.Optimizer._optimizer_step_code",
    "torch.Tensor.data_ptr",
    "torch.Tensor.numpy",
    "torch.Tensor.tolist",
)
def _break_graph(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    assert _thread.regions is not None
    _thread.regions.break_graph()
    return original(*args, **kwargs)
