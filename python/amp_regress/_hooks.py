"""Ways to listen to a user's training loop without changing its objects."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from amp_regress._core import checks

_without_modes: Callable[[], contextlib.AbstractContextManager[None]] = (
    torch._C.DisableTorchFunction
)


@contextlib.contextmanager
def intercepted(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends this thread's calls of `owner.name` to `wrapper`, with the original first."""
    original = getattr(owner, name)
    was_own = name in vars(owner)
    thread: int | None = threading.get_ident()

    @functools.wraps(original, updated=())
    def choose(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, choose)
    try:
        yield
    finally:
        # If something else has wrapped it since, it stays in that chain and does nothing.
        thread = None
        if vars(owner).get(name) is choose:
            if was_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)


@contextlib.contextmanager
def in_mode(make: Callable[[], TorchFunctionMode]) -> Iterator[None]:
    """PyTorch suspends a mode inside backward(), where a checkpoint's replay needs it."""

    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with make():
            return original(*args, **kwargs)

    with make(), intercepted(torch.autograd, "_engine_run_backward", run_backward):
        yield


@contextlib.contextmanager
def module_calls(
    model: Module, enter: Callable[[str], None], leave: Callable[[], None]
) -> Iterator[None]:
    """Calls back around the forward pass of each of `model`'s modules, also when it raises.

    The hooks are global, so the model can still be copied and pickled.
    """
    # Each module is held, so that its id stays its own.
    paths = {id(module): (path, module) for path, module in model.named_modules()}
    thread = threading.get_ident()
    running: list[Module] = []

    def before(module: Module, _: object) -> None:
        if id(module) in paths and threading.get_ident() == thread:
            running.append(module)
            enter(paths[id(module)][0])

    def after(module: Module, *_: object) -> None:
        if running and running[-1] is module and threading.get_ident() == thread:
            running.pop()
            leave()

    with (
        register_module_forward_pre_hook(before),
        register_module_forward_hook(after, always_call=True),
    ):
        try:
            yield
        finally:
            for _ in running:  # PyTorch calls no hook on a KeyboardInterrupt.
                leave()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own bookkeeping, which no watch, emulation, autocast or autograd should see."""
    with _without_modes(), torch.no_grad(), checks.plain_ops():
        yield


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def named_state(model: Module, optimizers: Iterable[Optimizer]) -> dict[str, torch.Tensor]:
    """The tensors that outlive a step, under the names that the core expects."""
    parameters = dict(model.named_parameters())
    state: dict[str, Any] = {
        f"model.{name}": tensor for name, tensor in (*parameters.items(), *model.named_buffers())
    }
    for optimizer in optimizers:
        for name, parameter in parameters.items():
            entries = optimizer.state.get(parameter, {})
            state.update({f"optimizer.{name}.{key}": value for key, value in entries.items()})
    return {name: value for name, value in state.items() if is_plain_tensor(value)}


def is_plain_tensor(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not value.is_meta
    )


def is_scaled_by(loss: object, node: object) -> bool:
    """Whether `loss` is the result of the autograd `node`, or that times or over a few numbers."""
    earlier = getattr(loss, "grad_fn", None)
    for _ in range(4):
        if earlier is None or earlier is node:
            return earlier is not None
        earlier = earlier.next_functions[0][0] if earlier.next_functions else None
    return False
