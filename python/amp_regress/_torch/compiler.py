"""Keeps Dynamo from compiling, and tells of each call that it would have compiled."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

# Optimisers import this on first use anyway. Here it cannot take an emulated GPU for a real one.
import torch._dynamo
import torch._inductor.config

from amp_regress._torch import flex_attention
from amp_regress._torch.patches import PatchSet, target

_patches = PatchSet()


@dataclasses.dataclass(frozen=True)
class CompiledCall:
    """A call of what `torch.compile` returned."""

    function: Any
    """Or the module."""
    backend: str
    options: Mapping[str, Any]
    is_full_graph: bool

    def option(self, name: str) -> Any:
        """As `options=` gives it, or else as `torch._inductor.config` does."""
        return self.options[name] if name in self.options else getattr(torch._inductor.config, name)


def keeping_casts() -> Any:
    """A context, in which compiled code rounds as eager code does."""
    return torch._inductor.config.patch(emulate_precision_casts=True)


def has_attention_pattern(number: int) -> bool:
    """Inductor numbers the forms of attention that it fuses, and releases add to them."""
    folder = Path(torch._inductor.__file__).parent / "fx_passes" / "serialized_patterns"
    return (folder / f"_sfdp_pattern_{number}.py").exists()


class Follower(Protocol):
    def enter(self, call: CompiledCall) -> Callable[[], None]:
        """Returns what to call once the function has returned or raised."""

    def disable(self, frame: types.FrameType) -> None:
        """A function with `torch.compiler.disable` runs for as long as this frame does."""

    def one_kernel(self, operands: Any) -> contextlib.AbstractContextManager[None]:
        """The ops meanwhile stand for a kernel that Inductor takes as it is."""


class _Thread(threading.local):
    follower: Follower

    def __init__(self) -> None:
        self.ended: list[Callable[[], None]] = []


_thread = _Thread()


@contextlib.contextmanager
def followed_by(follower: Follower) -> Iterator[None]:
    """Meanwhile this thread's compiled functions run their own Python code."""
    _thread.follower = follower
    with _patches.applied():
        yield


def _unless_exporting(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.export` asks for a graph, and computes nothing."""

    def choose(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    return choose


def _dynamos_frame() -> types.FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(
        each for each in frames if each.f_code.co_filename == torch._dynamo.eval_frame.__file__
    )


def _call_of(function: Any, callback: Any, is_full_graph: bool) -> CompiledCall:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    name = getattr(callback, "compiler_name", None) or getattr(callback, "__name__", "")
    options = callback.config if isinstance(callback, torch._TorchCompileInductorWrapper) else {}
    # Dynamo puts a function of its own around PyTorch's modules.
    if getattr(function, "__globals__", None) is vars(torch._dynamo.external_utils):
        function = inspect.getclosurevars(function).nonlocals.get("fn", function)
    owner = getattr(function, "__self__", None)
    function = owner if isinstance(owner, torch.nn.Module) else function
    return CompiledCall(function, str(name), options, is_full_graph)


def _is_users_choice(disabled: Any) -> bool:
    """PyTorch disables Dynamo in parts that it compiles another way, as it does checkpoints."""
    is_pytorchs = str(getattr(disabled, "__module__", "")).startswith("torch.")
    return not is_pytorchs and getattr(disabled, "__name__", "") != "__torch_dispatch__"


@_patches.wrap("torch._dynamo.eval_frame._callback_from_stance")
@_unless_exporting
def _choose_no_compiler(original: Callable[..., Any], given: Any) -> None:
    """Dynamo's wrapper asks this just ahead of the call, also if it was made before our patches."""
    frame = _dynamos_frame()
    wrapper = frame.f_locals
    if "fn" not in wrapper:  # Dynamo's context is entered by hand.
        return
    if given is None:
        if _is_users_choice(wrapper["fn"]):
            _thread.follower.disable(frame)
    elif (callback := original(given)) and not torch._dynamo.config.disable:
        call = _call_of(wrapper["fn"], callback, wrapper["self"].fullgraph)
        wrapper["cleanups"].append(
            functools.partial(_thread.ended.append, _thread.follower.enter(call))
        )


@_patches.wrap("torch._dynamo.eval_frame._maybe_set_eval_frame")
def _leave(original: Callable[..., Any], callback: Any) -> Any:
    """The wrapper's last call. Until then, it would undo the end of a dispatch mode."""
    while _thread.ended:
        _thread.ended.pop()()
    return original(callback)


@_patches.wrap(target("torch._dynamo.eval_frame.set_fullgraph_compiled_frame_count", since="2.16"))
@_unless_exporting
def _count_no_frames(_: Any, count: int) -> int:
    """`fullgraph=True` would raise because nothing was compiled. 0 says that a caller counts."""
    return 0


@_patches.wrap("torch.nn.attention.flex_attention._warn_once")
def _warn(original: Callable[..., None], warning_id: str, *args: Any, **kwargs: Any) -> None:
    """One warning advises to compile flex_attention, which the user may well have done."""
    if warning_id != "flex_attention_performance":
        original(warning_id, *args, **kwargs)


# These operators rely on Dynamo to find the tensors that their functions capture. Without it they
# would pass no gradient to those.


@_patches.wrap("torch._higher_order_ops.flex_attention.FlexAttentionHOP.__call__")
@_unless_exporting
def _flex_attention(_: Any, operator: Any, *args: Any) -> Any:
    with _thread.follower.one_kernel(args[:3]):
        return flex_attention.attend(*args)


@_patches.wrap("torch._higher_order_ops.cond.CondOp.__call__")
@_unless_exporting
def _cond(_: Any, operator: Any, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


@_patches.wrap("torch._higher_order_ops.while_loop.WhileLoopOp.__call__")
@_unless_exporting
def _while_loop(
    _: Any, operator: Any, goes_on: Any, body: Any, carried: Any, constants: Any, **__: Any
) -> Any:
    while goes_on(*carried, *constants):
        carried = body(*carried, *constants)
    return carried


@_patches.wrap("torch._ops.HigherOrderOperator.__call__")
@_unless_exporting
def _dtensor_draw(original: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Newer PyTorch would take the op hook for a sign of fake tensors, and find none."""
    if operator.name() == "run_dtensor_rng_op":
        return operator.py_kernels[torch._C.DispatchKey.CUDA](*args, **kwargs)
    return original(operator, *args, **kwargs)


# Inductor has captured no graph here, and a CPU build cannot even import the code that drops them.
_patches.replace("torch._TorchCompileInductorWrapper", reset=lambda _: None)
