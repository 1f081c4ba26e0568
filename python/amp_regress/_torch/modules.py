"""A module's own parts. PyTorch's public ways to list them build a name for each, and are slow."""

from collections.abc import Mapping
from types import CodeType

import torch
from torch import nn


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def own_transient_buffers(module: nn.Module) -> list[str]:
    return sorted(module._non_persistent_buffers_set)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of DistributedDataParallel, DataParallel and torch.compile."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    # TorchScript's table of modules has no `get`.
    compiled = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401
    return module if compiled is None else unwrapped(compiled)


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


def may_leave_early(model: nn.parallel.DistributedDataParallel) -> bool:
    """Whether it is inside `join()`."""
    return bool(model._join_config.enable)


def is_module_call(code: CodeType) -> bool:
    """Whether a frame with this code is PyTorch's, on its way into a module's `forward`."""
    return code.co_name == "_call_impl"
