"""A model's modules and tensors, under the names that they have without any wrapper."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import nn

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Outside autograd, and with tensors on their real devices: an emulation calls them "cuda"."""
    with torch._C.DisableTorchFunction(), torch.no_grad():  # type: ignore[no-untyped-call]
        yield


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(module.module)
    compiled = module._modules.get("_orig_mod")  # torch.compile's wrapper
    return module if compiled is None else _unwrapped(compiled)


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()

    def visit(path: str, module: nn.Module) -> None:
        module = _unwrapped(module)
        if id(module) in seen:
            return
        seen.add(id(module))
        found[path] = module
        for name, child in module._modules.items():
            if child is not None:
                visit(_joined(path, name), child)

    visit("", model)
    return found


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(pairs: Iterator[tuple[str, _Tensor | None]]) -> dict[str, _Tensor]:
    """A tied weight goes by its first name, as in named_parameters()."""
    first: dict[int, tuple[str, _Tensor]] = {}
    for name, tensor in pairs:
        if tensor is not None:
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def parameters_of(modules: dict[str, nn.Module]) -> dict[str, nn.Parameter]:
    return _distinct(
        (_joined(path, name), tensor)
        for path, module in modules.items()
        for name, tensor in module._parameters.items()
    )


def buffers_of(modules: dict[str, nn.Module]) -> dict[str, torch.Tensor]:
    return _distinct(
        (_joined(path, name), tensor)
        for path, module in modules.items()
        for name, tensor in module._buffers.items()
    )


def transient_buffers_of(modules: dict[str, nn.Module]) -> list[str]:
    """Those that state_dict() leaves out. Many are caches, whose shape follows the input."""
    return [
        _joined(path, name)
        for path, module in modules.items()
        for name in sorted(module._non_persistent_buffers_set)
    ]


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
