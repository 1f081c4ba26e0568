"""Hands the core's tracer the tensors of a model, under the names by which two runs are paired."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from amp_regress._compiled.regions import latest_values_of
from amp_regress._core import comparing
from amp_regress._observe.events import Call, Listener
from amp_regress._observe.model import ModelView
from amp_regress._torch.tensors import is_plain_tensor, whole_tensor, without_modes

Named = list[tuple[str, torch.Tensor]]
_DEEPEST = 3


def tensors_in(value: object, label: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Each with its place in the containers, such as "logits" or "0.mask"."""
    if isinstance(value, torch.Tensor):
        yield label, value
        return
    parts: Iterable[tuple[object, object]] = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, tuple | list):
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = ((x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value))
    for key, part in parts if depth else ():
        yield from tensors_in(part, f"{label}.{key}" if label else str(key), depth - 1)


def outputs_in(output: object, is_outermost: bool) -> Named:
    """The first has no label, so that a tensor pairs with a tuple or a dict that begins with it.

    Single numbers are left out. Those are mostly losses, which micro-batches divide differently.
    """
    found = [(label, x) for label, x in tensors_in(output) if x.dim() > 0]
    if not is_outermost:
        found = [each for each in found if each[1].is_floating_point()][:1]
    return [("", found[0][1]), *found[1:]] if found else []


def whole(tensors: Iterable[tuple[str, Any]]) -> Named:
    return [(name, whole_tensor(x)) for name, x in tensors if is_plain_tensor(x)]


def note_state(tracer: comparing.RunTracer, view: ModelView, trained: Mapping[str, Any]) -> None:
    frozen = ((name, x) for name, x in view.parameters().items() if name not in trained)
    tracer.note_state(whole(trained.items()), whole(frozen), whole(view.buffers().items()))


class OutputFeed(Listener):
    """It listens after whoever tells the watch of modules."""

    def __init__(self, tracer: comparing.RunTracer, depth: int = 0) -> None:
        self.tracer, self.depth = tracer, depth

    def on_module(self, name: str) -> None:
        self.depth += 1

    def after_module(self, name: str, call: Call, output: Any) -> None:
        self.depth -= 1
        with without_modes():
            outputs = outputs_in(output, is_outermost=self.depth == 0)
            self.tracer.note_outputs(name, [(label, latest_values_of(x)) for label, x in outputs])
