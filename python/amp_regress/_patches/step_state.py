"""Lines that widen the 16-bit state which a step function finds ready, and so cannot patch."""

import inspect
from collections.abc import Iterator, Mapping

import torch
from torch.nn import Module

from amp_regress._observe.source_lines import owner_of
from amp_regress._observe.training_setup import NARROW_NAMES

# As in `self.average.shadow`.
_DEEPEST = 2


def variables_of(step: object) -> dict[str, object]:
    """Those that it takes from around it, and a method's `self`. A trainer's step has none."""
    function = inspect.unwrap(getattr(step, "__func__", step))  # type: ignore[arg-type]
    if not inspect.isfunction(function) or owner_of(function.__code__.co_filename) == "hidden":
        return {}
    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # A variable of its closure is not set yet.
        return {}
    own = {"self": step.__self__} if inspect.ismethod(step) else {}
    return {**found.globals, **found.nonlocals, **own}


def lines_that_widen(variables: Mapping[str, object]) -> list[str]:
    seen: dict[int, object] = {}
    return [line for name, x in variables.items() for line in _lines_for(name, x, _DEEPEST, seen)]


def _lines_for(name: str, value: object, depth: int, seen: dict[int, object]) -> Iterator[str]:
    if id(value) in seen:
        return
    seen[id(value)] = value
    if _is_narrow_state(value):
        yield f"{name}.data = {name}.data.float()"
    elif isinstance(value, Module):
        if any(map(_is_narrow_state, (*value.parameters(), *value.buffers()))):
            yield f"{name}.float()"
    elif isinstance(value, dict | list | tuple):
        items = list(value.values() if isinstance(value, dict) else value)
        if items and all(map(_is_narrow_state, items)):
            each = f"{name}.values()" if isinstance(value, dict) else name
            yield f"for tensor in {each}: tensor.data = tensor.data.float()"
    if depth and not (inspect.ismodule(value) or inspect.isclass(value)):
        for key, member in getattr(value, "__dict__", {}).items():
            if isinstance(key, str) and key.isidentifier() and not key.startswith("_"):
                yield from _lines_for(f"{name}.{key}", member, depth - 1, seen)


def _is_narrow_state(value: object) -> bool:
    is_narrow = isinstance(value, torch.Tensor) and value.dtype in NARROW_NAMES
    return is_narrow and not value.requires_grad  # type: ignore[attr-defined]
