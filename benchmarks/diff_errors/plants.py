"""Changes to plant in one module. Most are smaller than one bf16 rounding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from ways import Plant

NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d, nn.RMSNorm)
Maker = Callable[[str], Plant]


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return gradient * context.factor, None


scaled_gradient: Callable[..., Any] = ScaledGradient.apply


def in_module(name: str, change: Callable[[Any], object]) -> Plant:
    def in_model(model: nn.Module) -> None:
        change(model.get_submodule(name))

    return Plant(in_model)


def on_output(function: Callable[[torch.Tensor], Any]) -> Maker:
    def plant(name: str) -> Plant:
        def change(module: Any) -> None:
            forward = module.forward
            module.forward = lambda *args, **kwargs: function(forward(*args, **kwargs))

        return in_module(name, change)

    return plant


def on_group(**settings: float) -> Maker:
    def plant(name: str) -> Plant:
        def change(groups: dict[str, Any]) -> None:
            group = groups[f"{name}.weight"]
            group.update({key: group[key] * factor for key, factor in settings.items()})

        return Plant(in_groups=change)

    return plant


def on_module(change: Callable[[Any], object]) -> Maker:
    return lambda name: in_module(name, change)


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv2d)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, NORMS) or type(module).__name__.endswith("RMSNorm")


def is_activation(module: nn.Module) -> bool:
    return any(word in type(module).__name__ for word in ("GELU", "ReLU", "SiLU"))


def has_weight(module: nn.Module) -> bool:
    return is_layer(module) or is_norm(module)


def other_epsilon(module: Any) -> None:
    setattr(module, "eps" if hasattr(module, "eps") else "variance_epsilon", 1e-3)


def other_activation(module: Any) -> None:
    name = type(module).__name__
    if "ReLU" in name:
        module.forward = lambda x: F.leaky_relu(x, 0.003)
    else:
        module.forward = lambda x: x * torch.sigmoid((1.702 if "GELU" in name else 1.01) * x)


def with_bias(x: torch.Tensor) -> torch.Tensor:
    """Not one constant for all channels, which a layer norm or a softmax would take away."""
    return (x + 1e-3 * torch.arange(x.size(-1), device=x.device).cos()).to(x.dtype)


def other_weights(module: Any) -> None:
    with torch.no_grad():
        module.weight.mul_(0.99)


# By name: the modules that it fits, and what makes it for one of them.
PLANTS = {
    "output times 1.002": (has_weight, on_output(lambda x: x * 1.002)),
    "output plus a bias": (is_layer, on_output(with_bias)),
    "soft cap": (is_norm, on_output(lambda x: 20 * torch.tanh(x / 20))),
    "shifted by one": (is_layer, on_output(lambda x: x.roll(1, 1))),
    "dropout added": (is_layer, on_output(lambda x: F.dropout(x, 0.02))),
    "other epsilon": (is_norm, on_module(other_epsilon)),
    "other activation": (is_activation, on_module(other_activation)),
    "other initial weights": (is_layer, on_module(other_weights)),
    "frozen": (has_weight, on_module(lambda module: module.weight.requires_grad_(False))),
    "backward halved": (has_weight, on_output(lambda x: scaled_gradient(x, 0.5))),
    "backward 2% off": (is_layer, on_output(lambda x: scaled_gradient(x, 1.02))),
    "other learning rate": (has_weight, on_group(lr=1.1)),
    "no weight decay": (has_weight, on_group(weight_decay=0)),
}
