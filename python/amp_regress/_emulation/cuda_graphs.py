"""CUDA graphs: a capture notes each op with its memory, and a replay runs those ops again.

A real capture computes nothing. This one has to, for the shapes of the results, and then puts back
what it changed.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amp_regress._compiled import places
from amp_regress._compiled.op_kinds import Kind, base_name, kind_of
from amp_regress._core.placement import Place, call_placed, draws_on_gpu, is_on_gpu
from amp_regress._emulation import stand_ins
from amp_regress._emulation.generator import gpu_generator
from amp_regress._emulation.thread import patches
from amp_regress._torch import dispatch
from amp_regress._torch.dispatch import DispatchMode, Op, tensors_in
from amp_regress._torch.optimizers import between_global_hooks
from amp_regress._torch.patches import target
from amp_regress._torch.tensors import plain_tensors, unobserved, without_modes

_Node = Callable[[], object]
_BACKWARD = target("torch.autograd.backward")
_MODULE_CALL = target("torch.nn.Module._call_impl")
_SCALE = target("torch.amp.GradScaler.scale")


class _Thread(threading.local):
    capture: "_Capture | None" = None


_thread = _Thread()


def _run(nodes: list[_Node]) -> None:
    for node in nodes:
        node()


def _pinned(value: Any) -> Any:
    """A graph keeps the memory and the layout, whatever becomes of the tensor."""
    if isinstance(value, tuple | list):
        return list(map(_pinned, value))
    if isinstance(value, dict):
        return {name: _pinned(each) for name, each in value.items()}
    with unobserved():
        return value.detach() if isinstance(value, Tensor) else value


def _repeat(op: Op, args: list[Any], kwargs: dict[str, Any], results: list[Tensor]) -> None:
    given = {id(each) for each in tensors_in((args, kwargs))}
    fresh = call_placed(op, tuple(args), kwargs, Place.gpu)
    for result, value in zip(results, tensors_in(fresh), strict=True):
        if id(value) not in given:
            result.copy_(value)


def repeat_forward(module: torch.nn.Module, nodes: list[_Node]) -> None:
    """An observer takes this call for the module's forward pass."""
    _run(nodes)


class CapturedGraph(torch.autograd.Function):
    """Replays the ops of a backward pass inside one, which is how a watch knows them for that."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, nodes: list[_Node], *losses: Tensor) -> Any:
        ctx.nodes = nodes
        return tuple(loss.clone() for loss in losses)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        with plain_tensors():
            _run(ctx.nodes)
        return (None,) * (2 + len(gradients))


def _repeat_backward(losses: list[Tensor], nodes: list[_Node]) -> None:
    with torch.enable_grad():
        apply: Any = CapturedGraph.apply
        roots = apply(torch.zeros((), device="cpu", requires_grad=True), nodes, *losses)
    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


class _Capture(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[list[_Node]] = [[]]
        """The graph's, and then those of each pass or update that is under way."""
        self._earlier: dict[torch.UntypedStorage, tuple[Tensor, Tensor] | None] = {}
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        state = gpu_generator.get_state()
        _thread.capture = self
        try:
            with (
                register_optimizer_step_pre_hook(self._before_update),
                register_optimizer_step_post_hook(self._after_update),
                _MODULE_CALL.wrapped(self._forward),
                _BACKWARD.wrapped(self._backward),
                _SCALE.wrapped(self._scale),
                self,
            ):
                yield
        finally:
            _thread.capture = None
            gpu_generator.set_state(state)
            with plain_tensors():
                for memory, earlier in filter(None, self._earlier.values()):
                    memory.copy_(earlier)
            self._earlier.clear()

    def note(self, node: _Node, written: Sequence[Tensor]) -> None:
        """Call it ahead of the writes."""
        for tensor in written:
            if (storage := tensor.untyped_storage()) not in self._earlier:
                with unobserved():
                    whole = dispatch.over(storage, tensor.dtype)
                    self._earlier[storage] = whole, whole.clone()
        self.nodes[-1].append(functools.partial(places.run_at, places.here(), node))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        with without_modes():
            if not dispatch.is_observed():
                return op(*args, **kwargs)
            if op.is_view and dispatch.is_composite(op):  # Such as `to`, which may copy.
                with self:
                    return dispatch.run_composite(op, args, kwargs)
            if kind_of(op) is Kind.VIEW or "empty" in base_name(op):
                return op(*args, **kwargs)
            return self._capture(op, args, kwargs)

    def _capture(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = list(tensors_in((args, kwargs)))
        if kind_of(op) is Kind.SYNC:
            if any(map(draws_on_gpu, operands)):
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
            return op(*args, **kwargs)
        written = [
            args[place] if place < len(args) else kwargs.get(name)
            for place, name in dispatch.written_arguments(op)
        ]
        if "batch_norm" in base_name(op):  # Its schema does not mark the running statistics.
            written += [each for each in operands if each.ndim == 1]
        results: list[Tensor] = []
        node = functools.partial(_repeat, op, _pinned(args), _pinned(kwargs), results)
        self.note(node, [each for each in tensors_in(written) if is_on_gpu(each)])
        result = op(*args, **kwargs)
        results += _pinned(list(tensors_in(result)))
        if not any(map(is_on_gpu, (*operands, *results))):
            self.nodes[-1].pop()  # The host's work is done once, during the capture.
        return result

    def _forward(self, original: Callable[..., Any], module: Any, /, *a: Any, **k: Any) -> Any:
        if len(self.nodes) > 1:
            return original(module, *a, **k)
        self.nodes.append([])
        try:
            return original(module, *a, **k)
        finally:
            self.note(functools.partial(repeat_forward, module, self.nodes.pop()), ())

    def _backward(self, original: Callable[..., None], tensors: Any, *a: Any, **k: Any) -> None:
        if len(self.nodes) > 1 or dispatch.running_node() is not None:
            return original(tensors, *a, **k)
        self.nodes.append([])
        try:
            return original(tensors, *a, **k)
        finally:
            losses = _pinned(list(tensors_in(tensors)))
            self.note(functools.partial(_repeat_backward, losses, self.nodes.pop()), ())

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """On a replay, the call only tells a watch of the scale."""
        self.note(functools.partial(scaler.scale, _pinned(outputs)), ())
        return original(scaler, outputs)

    def _before_update(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self.nodes.append([])

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            update = functools.partial(_run, self.nodes.pop())
            self.note(functools.partial(between_global_hooks, optimizer, update), ())


def note_kernel(launch: Callable[[], object], tensors: Sequence[Tensor]) -> None:
    """For a kernel that is no op, and may write any of these. Call it ahead of the launch."""
    if _thread.capture is not None:
        _thread.capture.note(launch, tensors)


class _Graph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._nodes: list[_Node] | None = None
        self._capture = contextlib.ExitStack()

    def capture_begin(self, *_: Any, **__: Any) -> None:
        if self._nodes is not None or _thread.capture is not None:
            raise RuntimeError("This CUDAGraph owns a captured graph, or a capture is under way.")
        capture = _Capture()
        self._capture.enter_context(capture.running())
        self._nodes = capture.nodes[0]

    def capture_end(self) -> None:
        self._capture.close()

    def replay(self) -> None:
        if self._nodes is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with plain_tensors(), torch.autocast("cuda", enabled=False):
            _run(self._nodes)

    def reset(self) -> None:
        self._nodes = None

    def pool(self) -> tuple[int, int]:
        return 0, 0

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: torch.Generator) -> None:
        pass


class _Capturing:
    """It is no generator, since `torch.cuda.graph` is a class."""

    def __init__(self, cuda_graph: _Graph, *_: Any, **__: Any) -> None:
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin()

    def __exit__(self, *exception: object) -> None:
        self.cuda_graph.capture_end()


def _as_they_are(callables: Any, *_: Any, **__: Any) -> Any:
    stand_ins.note("The functions that were given to make_graphed_callables ran without a graph.")
    return callables


patches.replace(
    "torch.cuda",
    CUDAGraph=_Graph,
    graph=_Capturing,
    graph_pool_handle=lambda: (0, 0),
    is_current_stream_capturing=lambda: _thread.capture is not None,
    make_graphed_callables=_as_they_are,
)
