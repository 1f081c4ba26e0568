"""Compares two functions or models on the same inputs."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from amp_regress._compiled import places
from amp_regress._core import comparing, diagnosis
from amp_regress._emulation.placement import count_as_gpus
from amp_regress._observe.model import ModelView, device_of
from amp_regress._observe.observer import Observer
from amp_regress._observe.steps import Steps
from amp_regress._observe.trace_feed import OutputFeed, note_state, tensors_in
from amp_regress._observe.watch_feed import ModuleFeed
from amp_regress._recording.random_state import compact, random_state, set_random_state
from amp_regress._torch.tensors import unobserved, with_each_tensor

_ROOT = "model"
_DEEPEST = 16


class Comparison:
    """What `compare` returns. Print it for the place and the size of a difference.

    Examples:
        >>> found = amp_regress.compare(torch.nn.GELU(), torch.nn.GELU("tanh"), batches[0])
        >>> found.verdict, found.first_difference["op"]
        ('different', 'aten::gelu')
    """

    def __init__(self, diff: comparing.RunDiff) -> None:
        self._diff, self._answer = diff, json.loads(diff.json())

    @property
    def verdict(self) -> Literal["identical", "rounding", "different"]:
        """`rounding` means that bits differ, and that rounding explains it."""
        verdict: Literal["identical", "rounding", "different"] = self._answer["verdict"]
        return verdict

    @property
    def first_difference(self) -> dict[str, Any] | None:
        """As in diff.json: `phase`, `module`, `op`, `file`, `line`, `text`, `error` and more."""
        first: dict[str, Any] | None = self._answer["first_difference"]
        return first

    @property
    def not_compared(self) -> list[str]:
        """The parts of one that have no partner in the other."""
        return list(self._answer["not_compared"])

    def to_json(self) -> str:
        """In the layout of diff.json."""
        return self._diff.json()

    def _repr_html_(self) -> str:
        return self._diff.summary_html()

    def __bool__(self) -> bool:
        raise TypeError("a Comparison is neither true nor false; look at its verdict")

    def __repr__(self) -> str:
        return self._diff.text().decode(errors="replace").rstrip()


def compare(
    first: Callable[..., Any], second: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Comparison:
    """Calls both with the same arguments, and tells whether they differ by more than rounding.

    Each op also runs in fp32, and those twins are what is compared. So no tolerance has to be
    picked, and a bug far below one bf16 rounding is found. If the outputs need gradients, both get
    the same random ones, and the gradients of the arguments and of the parameters are compared too.
    Under `torch.no_grad()`, only the outputs are.

    Both start from the same random state, and get their own copies of the tensors. No `.grad`,
    buffer or generator is left changed. Call it inside any `emulate` or `autocast`. A kernel that
    it cannot see into has no twin, and is held to a few roundings.

    Args:
        first: A function or a module, such as the reference. Its outputs are the tensors that it
            returns, alone or in tuples, lists, dicts and dataclasses.
        second: Another, which returns the same tensors in the same order.

    Examples:
        >>> def by_hand(x):
        ...     return x - x.exp().sum(-1, keepdim=True).log()
        >>> logits = batches[0].bfloat16().requires_grad_()
        >>> amp_regress.compare(by_hand, lambda x: x.log_softmax(-1), logits).verdict
        'rounding'
    """
    for function in (first, second):
        if not callable(function):
            raise TypeError(
                f"compare needs two functions or modules, not {type(function).__name__}"
            )
    models = [each for each in map(_module_of, (first, second)) if each is not None]
    devices = [*(x.device for _, x in tensors_in((args, kwargs))), *map(device_of, models)]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    with unobserved():
        state = compact(random_state(device))
    runs = []
    for function in (first, second):
        try:
            runs.append(_traced_call(function, args, kwargs))
        finally:
            with unobserved():
                set_random_state(state, device)
    names = map(_name_of, (first, second))
    return Comparison(comparing.compare_calls(next(names), runs[0], next(names), runs[1]))


def assert_equivalent(
    first: Callable[..., Any], second: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Raises AssertionError, with the place, if `compare` finds more than rounding.

    Examples:
        ```python
        def test_the_fused_loss():
            logits = torch.randn(8, 50, dtype=torch.bfloat16, requires_grad=True)
            labels = torch.randint(50, (8,))
            amp_regress.assert_equivalent(
                torch.nn.functional.cross_entropy,
                lambda x, y: (x.logsumexp(-1) - x[range(8), y]).mean(),
                logits,
                labels,
            )
        ```
    """
    __tracebackhide__ = True
    if (found := compare(first, second, *args, **kwargs)).verdict == "different":
        raise AssertionError(str(found))


def _module_of(function: object) -> nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def _name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _traced_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> comparing.StoredRun:
    view = ModelView()
    if (model := _module_of(function)) is not None:
        count_as_gpus(model)
        view.add(_ROOT, model)
    args, kwargs = with_each_tensor(_own_copy, (args, dict(kwargs)))
    inputs = [*tensors_in(args, depth=_DEEPEST), *tensors_in(kwargs, depth=_DEEPEST)]
    trained = {name: x for name, x in view.parameters().items() if x.requires_grad}
    watch = diagnosis.Watch(diagnosis.WatchOptions([], True))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_buffers_kept(view))
        stack.callback(watch.stop)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        tracer = comparing.RunTracer(watch)
        stack.enter_context(Observer([ModuleFeed(watch), OutputFeed(tracer, 1)], Steps(), view))
        # Autocast would hand the second call the casts that the first made, which have no twins.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        note_state(tracer, view, trained)
        tracer.note_inputs(_ROOT, inputs, False)
        with _inside_root(watch):
            # Not the leaves themselves, which it could not write to.
            copies = with_each_tensor(_writable, (args, kwargs))
            result = function(*copies[0], **copies[1])
        outputs = [x for _, x in tensors_in(result, depth=_DEEPEST)]
        if not outputs:
            raise ValueError(f"{_name_of(function)} returned no tensor, so nothing can be compared")
        tracer.note_outputs(_ROOT, [(f"result {i}", x) for i, x in enumerate(outputs)])
        leaves = {f"{_ROOT}.argument {label.replace('.', '/')}": x for label, x in inputs}
        for name, gradient in _gradients(outputs, leaves | trained):
            tracer.note_gradient(name, gradient)
        content = tracer.end_step([], False, False, 0, 0) + tracer.describe_run({})
    return comparing.StoredRun(content, _name_of(function))


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.requires_grad else tensor


@contextlib.contextmanager
def _inside_root(watch: diagnosis.Watch) -> Iterator[None]:
    watch.enter_module(_ROOT)
    places.note_module(watch, _ROOT)
    try:
        yield
    finally:
        watch.leave_module()
        places.note_module_end()


@contextlib.contextmanager
def _buffers_kept(view: ModelView) -> Iterator[None]:
    with unobserved():
        kept = [(each, each.clone()) for each in view.buffers().values()]
    try:
        yield
    finally:
        with unobserved():
            for buffer, values in kept:
                if buffer.shape == values.shape and not torch.equal(buffer, values):
                    buffer.copy_(values)


def _gradients(
    outputs: list[torch.Tensor], leaves: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    leaves = {name: x for name, x in leaves.items() if x.requires_grad}
    if not leaves or not torch.is_grad_enabled():
        return
    pairs = [(x, _random_like(x, seed)) for seed, x in enumerate(outputs) if x.requires_grad]
    found: Any = [None] * len(leaves)
    if pairs:
        wanted, given = zip(*pairs, strict=True)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            found = torch.autograd.grad(wanted, list(leaves.values()), given, allow_unused=True)
    # In the order of the backward pass. A missing gradient is as different as a wrong one.
    for (name, leaf), gradient in reversed(list(zip(leaves.items(), found, strict=True))):
        yield name, torch.zeros_like(leaf) if gradient is None else gradient.to_dense()


def _random_like(output: torch.Tensor, seed: int) -> torch.Tensor:
    """Every format holds these values exactly, and none is 0."""
    with unobserved():
        generator = torch.Generator().manual_seed(seed)
        steps = torch.randint(-4, 4, output.shape, generator=generator)
        values = (2 * steps + 1) / 4
    return values.to(output.device, output.dtype)
