"""The one view of a model: its modules and tensors, under their names without any wrapper."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from amp_regress._torch.modules import (
    children_of,
    own_buffers,
    own_parameters,
    own_transient_buffers,
    unwrapped,
)
from amp_regress._torch.tensors import is_plain_tensor, local_part, without_modes

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


class ModelView:
    """The modules are those that the model had when the view was made; their tensors are live."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._names: dict[int, str] = {}
        if model is not None:
            self.add("", model)

    def add(self, name: str, module: nn.Module) -> None:
        """A module that is in several places goes by its first name, as in named_modules()."""
        module = unwrapped(module)
        if id(module) in self._names:
            return
        self._names[id(module)] = name
        self.modules[name] = module
        for child_name, child in children_of(module).items():
            if child is not None:
                self.add(joined(name, child_name), child)

    def clear(self) -> None:
        self.modules.clear()
        self._names.clear()

    def name_of(self, module: nn.Module) -> str | None:
        """None for a wrapper, and for a module that is no part of the model."""
        return self._names.get(id(module))

    def parameters(self) -> dict[str, nn.Parameter]:
        return _distinct(
            (joined(path, name), tensor)
            for path, module in self.modules.items()
            for name, tensor in own_parameters(module).items()
        )

    def buffers(self) -> dict[str, torch.Tensor]:
        return _distinct(
            (joined(path, name), tensor)
            for path, module in self.modules.items()
            for name, tensor in own_buffers(module).items()
        )

    def transient_buffers(self) -> list[str]:
        """Those that state_dict() leaves out. Many are caches, whose shape follows the input."""
        return [
            joined(path, name)
            for path, module in self.modules.items()
            for name in own_transient_buffers(module)
        ]

    def all_parameters(self, optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
        """The model's, and then those that are trained outside it."""
        trained = (each for optimizer in optimizers for each in parameters_of(optimizer))
        return list({id(each): each for each in (*self.parameters().values(), *trained)}.values())

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        trained = set(map(id, parameters_of(optimizer)))
        own = (each for module in self.modules.values() for each in own_parameters(module).values())
        return any(id(each) in trained for each in own)

    def state(self, optimizers: Iterable[Optimizer]) -> dict[str, torch.Tensor]:
        """The tensors that outlive a step, under the names that the core expects."""
        parameters = self.parameters()
        state: dict[str, Any] = {
            f"model.{name}": tensor for name, tensor in (parameters | self.buffers()).items()
        }
        for optimizer in optimizers:
            for name, parameter in parameters.items():
                entries = optimizer.state.get(parameter, {})
                state.update({f"optimizer.{name}.{key}": value for key, value in entries.items()})
        with without_modes():
            return {name: local_part(each) for name, each in state.items() if is_plain_tensor(each)}


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(pairs: Iterator[tuple[str, _Tensor | None]]) -> dict[str, _Tensor]:
    """A tied weight goes by its first name, as in named_parameters()."""
    first: dict[int, tuple[str, _Tensor]] = {}
    for name, tensor in pairs:
        if tensor is not None:
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def innermost(optimizer: Optimizer) -> Optimizer:
    """Without the wrappers of Accelerate and Lightning, or DeepSpeed's, which is no Optimizer."""
    inner = getattr(optimizer, "optimizer", None)
    while hasattr(inner, "param_groups"):
        optimizer = inner if isinstance(inner, Optimizer) else optimizer
        inner = getattr(inner, "optimizer", None)
    return optimizer


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def require_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
