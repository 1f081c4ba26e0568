"""Nested Python values as JSON, with their tensors set aside by name."""

from __future__ import annotations

import collections
import dataclasses
import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from amp_regress._core.placement import Place, draws_on_gpu, set_place

MAX_DEPTH = 32

Node = Any
"""JSON, except that a `NamedTensor` may stand where the file will have a tensor's name."""


@dataclasses.dataclass(frozen=True)
class NamedTensor:
    name: str
    tensor: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Unrecorded:
    """Stands in a replayed batch for an object that only pickle could have stored."""

    type_name: str


class MappingBatch(dict[Any, Any]):
    """Stands in for a mapping of another class, and acts like Transformers' BatchEncoding."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the recorded batch has no {name!r}")
        return self[name]

    def to(self, device: Any, *, non_blocking: bool = False) -> MappingBatch:
        for key, value in self.items():
            if isinstance(value, torch.Tensor):
                self[key] = value.to(device, non_blocking=non_blocking)
        return self


def json_number(value: float) -> float | str:
    """JSON has no NaN or infinity; `float` reads these names back."""
    return value if math.isfinite(value) else str(value)


def as_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def prefixed(node: Node, prefix: str) -> Node:
    """With `prefix` ahead of each tensor's name."""
    if isinstance(node, NamedTensor):
        return NamedTensor(prefix + node.name, node.tensor)
    if isinstance(node, dict):
        return {key: prefixed(item, prefix) for key, item in node.items()}
    return [prefixed(item, prefix) for item in node] if isinstance(node, list) else node


@dataclasses.dataclass
class Encoder:
    keep: Callable[[torch.Tensor], torch.Tensor] = as_is
    """Copies a tensor, if it could change before it is written."""
    home: torch.device | None = None
    """The model's device. Tensors on it are marked, so that a replay can put them there again."""
    left_out: set[str] = dataclasses.field(default_factory=set)
    """The types that could not be stored."""

    def encode(self, value: object, name: str, depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise ValueError(f"a value contains itself, or is nested over {MAX_DEPTH} levels deep")

        def child(key: object, item: object) -> Node:
            return self.encode(item, f"{name}.{key}", depth + 1)

        if isinstance(value, torch.Tensor):
            return self._tensor(value, name)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            array = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
            kind = "array" if isinstance(value, np.ndarray) else "array_scalar"
            return {kind: NamedTensor(name, torch.from_numpy(array))}
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, Mapping):
            kind = "dict" if type(value) is dict else "mapping"
            return {kind: [[child("key", key), child(key, item)] for key, item in value.items()]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            pairs = zip(value._fields, value, strict=True)
            return {"namedtuple": [[key, child(key, item)] for key, item in pairs]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [child(index, item) for index, item in enumerate(value)]}
        if isinstance(value, types.SimpleNamespace):
            return {"namespace": [[key, child(key, item)] for key, item in vars(value).items()]}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            keys = [field.name for field in dataclasses.fields(value)]
            return {"namespace": [[key, child(key, getattr(value, key))] for key in keys]}
        return self._leave_out(type(value).__name__)

    def _leave_out(self, type_name: str) -> Node:
        self.left_out.add(type_name)
        return {"unrecorded": type_name}

    def _tensor(self, value: torch.Tensor, name: str) -> Node:
        if value.is_nested or value.is_quantized or value.is_meta:
            return self._leave_out("nested, quantised or meta tensor")
        tensor = value.detach()
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return {
                "sparse": [
                    self._tensor(tensor.indices(), f"{name}.indices"),
                    self._tensor(tensor.values(), f"{name}.values"),
                    list(tensor.shape),
                ]
            }
        if tensor.layout != torch.strided:
            return self._leave_out(f"{tensor.layout} tensor")
        tensor = self.keep(tensor.as_subclass(torch.Tensor))
        node: dict[str, Any] = {"tensor": NamedTensor(name, tensor)}
        if tensor.is_complex():  # safetensors has only one of the complex types.
            parts = torch.view_as_real(tensor.resolve_conj())
            node = {"tensor": NamedTensor(name, parts), "complex": True}
        if not tensor.is_contiguous():  # channels_last selects other kernels.
            node["dim_order"] = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
        if value.requires_grad:
            node["requires_grad"] = True
        if tensor.device == self.home:
            node["with_model"] = True
        if draws_on_gpu(value):
            node["on_emulated_gpu"] = True
        return node


@dataclasses.dataclass(frozen=True)
class Decoder:
    tensors: Mapping[str, torch.Tensor]
    home: torch.device | None = None
    was_on_gpu: bool = False
    """Whether the recorded model was on a real GPU."""

    def decode(self, node: Node) -> Any:
        """The result may share memory with `tensors`."""
        match node:
            case None | int() | float() | str():
                return node
            case {"tensor": str()}:
                return self._tensor(node)
            case {"array": str(name)}:
                return self.tensors[name].numpy().copy()
            case {"array_scalar": str(name)}:
                return self.tensors[name].numpy()[()]
            case {"sparse": [indices, values, shape]}:
                return torch.sparse_coo_tensor(
                    self.decode(indices), self.decode(values), shape, check_invariants=True
                )
            case {"float": str(text)}:
                return float(text)
            case {"dict": list(pairs)}:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case {"mapping": list(pairs)}:
                return MappingBatch(self.decode({"dict": pairs}))
            case {"list": list(items)}:
                return [self.decode(item) for item in items]
            case {"tuple": list(items)}:
                return tuple(self.decode(item) for item in items)
            case {
                "namedtuple": [
                    ["data", data],
                    ["batch_sizes", sizes],
                    ["sorted_indices", order],
                    ["unsorted_indices", back],
                ]
            }:
                on_host = Decoder(self.tensors).decode(sizes)
                return PackedSequence(
                    self.decode(data), on_host, self.decode(order), self.decode(back)
                )
            case {"namedtuple": list(pairs)}:
                make: Any = collections.namedtuple
                kind = make("Batch", [key for key, _ in pairs], rename=True)
                return kind(*(self.decode(item) for _, item in pairs))
            case {"namespace": list(pairs)}:
                kind = dataclasses.make_dataclass("Batch", [key for key, _ in pairs])
                return kind(*(self.decode(item) for _, item in pairs))
            case {"unrecorded": str(type_name)}:
                return Unrecorded(type_name)
        raise ValueError(f"{node!r:.60} is not a stored value")

    def _tensor(self, node: Mapping[str, Any]) -> torch.Tensor:
        tensor = self.tensors[node["tensor"]].detach()
        if node.get("complex"):
            tensor = torch.view_as_complex(tensor)
        if order := node.get("dim_order"):
            tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
        if node.get("with_model") and self.home is not None:
            tensor = tensor.to(self.home)
        if node.get("on_emulated_gpu") or (node.get("with_model") and self.was_on_gpu):
            set_place(tensor, Place.gpu)
        return tensor.requires_grad_(bool(node.get("requires_grad")))
