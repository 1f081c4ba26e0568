"""Gives every rerun the same batches."""

import contextlib
import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from amp_regress._emulation.placement import placed_like
from amp_regress._rerun.snapshot import Undo, saved_global_generators
from amp_regress._torch.loaders import stop_workers, with_fresh_workers
from amp_regress._torch.tensors import unobserved


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Goes through tuples, lists, mappings and dataclasses, and keeps those that do not change."""
    if isinstance(value, (tuple, list)):
        items = [map_leaves(function, item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        kind: Any = type(value)
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    put: Callable[[Any, Any, Any], None]
    if isinstance(value, MutableMapping):
        parts, put = dict(value), operator.setitem
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        put = object.__setattr__
    else:
        return function(value)
    result = value
    for key, part in parts.items():
        if (mapped := map_leaves(function, part)) is not part:
            result = copy.copy(value) if result is value else result
            put(result, key, mapped)
    return result


class Batches:
    """The arguments of each call of the step function, without end."""

    def __init__(
        self, step: Callable[..., Any], source: Iterable[Any] | None, on_real_gpu: bool
    ) -> None:
        if isinstance(source, (torch.Tensor, Mapping, tuple, str)) or not (
            source is None or isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise TypeError(
                f"batches must be a list, a DataLoader or an iterator, not {type(source).__name__};"
                " for one batch, pass [batch]"
            )
        if isinstance(source, DataLoader) and source.persistent_workers:
            # Such workers carry their random state from one pass to the next.
            source = with_fresh_workers(source)
        self._source, self._on_real_gpu = source, on_real_gpu
        self.loader = source if isinstance(source, DataLoader) else None
        # What an iterator has given, since it cannot start again.
        self._kept: list[tuple[Any, Undo]] = []
        self._required = _required_parameters(step)
        if source is None and self._required:
            raise TypeError("step takes a batch, so pass batches: a list or a DataLoader")

    def __iter__(self) -> Generator[tuple[int, tuple[Any, ...]], None, None]:
        """Each with its place in the source. Closing it ends a DataLoader's workers."""
        while self._source is None:
            yield 0, ()
        while True:
            index = -1
            with contextlib.closing(self._one_pass(self._source)) as one_pass:
                for index, batch in enumerate(one_pass):
                    with unobserved():
                        fresh = map_leaves(_copy_of, batch)
                    yield index, self._spread(fresh) if len(self._required) > 1 else (fresh,)
            if index < 0:
                raise ValueError("batches is empty")

    def _spread(self, batch: Any) -> tuple[Any, ...]:
        names = self._required
        if isinstance(batch, Mapping):
            if set(batch) == set(names):
                return tuple(batch[name] for name in names)
            found = f"has the keys {', '.join(map(str, batch))}"
        elif isinstance(batch, Iterable) and not isinstance(batch, (torch.Tensor, str)):
            parts = tuple(batch)
            if not any(name.endswith(("_idx", "_index")) for name in names if "batch" in name):
                return parts
            found = "is spread over those, and has no index: wrap step in `lambda batch: ...`"
        else:
            found = f"is one {type(batch).__name__}"
        raise TypeError(f"step takes ({', '.join(names)}), but a batch {found}")

    def _one_pass(self, source: Iterable[Any]) -> Generator[Any, None, None]:
        if not isinstance(source, Iterator):
            iterator = iter(source)
            try:
                yield from iterator
            finally:
                stop_workers(iterator)
            return
        # Making a batch may draw random numbers, which later runs have to pass over too.
        for batch, restore_generators in self._kept:
            restore_generators()
            yield batch
        for batch in source:
            self._kept.append((batch, saved_global_generators(self._on_real_gpu)))
            yield batch


def _copy_of(leaf: Any) -> Any:
    """A step may change its batch in place."""
    if isinstance(leaf, torch.Tensor):
        return placed_like(leaf, leaf.detach().clone()).requires_grad_(leaf.requires_grad)
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf


def _required_parameters(step: Callable[..., Any]) -> list[str]:
    if not callable(step):
        raise TypeError(f"step must be a function, not {type(step).__name__}")
    return [
        name
        for name, each in inspect.signature(step).parameters.items()
        if each.default is each.empty and each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]
