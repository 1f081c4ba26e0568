"""Lets PyTorch's Transformer layers take their fused path for inference, as they do on a GPU.

They avoid it under any torch function mode, and so under ours. It matters where there is a mask:
a row that is masked throughout is NaN there, and padding comes out of a whole encoder as zeros.
Without a mask CUDA uses the attention kernels that the usual path has too.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from amp_regress._emulation.thread import patches
from amp_regress._torch.modes import without_own_modes
from amp_regress._torch.patches import target

_HAS_TORCH_FUNCTION = target("torch.overrides.has_torch_function")


def _as_without_us(original: Callable[[Any], bool], tensors: Any) -> bool:
    with without_own_modes():
        return original(tensors)


def _is_masked(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    given = dict(zip(inspect.signature(layer.forward).parameters, args, strict=False)) | kwargs
    tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
    return any("mask" in name or each.is_nested for name, each in tensors.items())


@patches.wrap(
    "torch.nn.MultiheadAttention.__call__",
    "torch.nn.TransformerEncoder.__call__",
    "torch.nn.TransformerEncoderLayer.__call__",
)
def _call(_: Any, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # It is looked up anew, because torch.fx replaces it while it traces.
    if layer.training or torch.compiler.is_compiling() or not _is_masked(layer, args, kwargs):
        return nn.Module.__call__(layer, *args, **kwargs)
    with _HAS_TORCH_FUNCTION.wrapped(_as_without_us):
        return nn.Module.__call__(layer, *args, **kwargs)
