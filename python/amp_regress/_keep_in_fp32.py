"""The one helper that a fix may ask the user's own training code to call."""

import fnmatch
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module

from amp_regress._torch.modules import unwrapped
from amp_regress._torch.tensors import map_tensors, tensors_in
from amp_regress._torch.tf32 import tf32

Model = TypeVar("Model", bound=Module)

_NARROW = (torch.float16, torch.bfloat16)


def keep_in_fp32(model: Model, *names: str) -> Model:
    """Makes some of a model's modules compute in fp32, and returns the model.

    Their weights and inputs become fp32, and autocast and TF32 are off inside them. Outside
    autocast, their results go back to the 16-bit dtype that the next layer expects. Call it after
    the model's last cast. The `state_dict` keeps its keys, and a deep copy keeps the change.

    Args:
        names: As in `named_modules()`, where `*` stands for any text, as in `"*.mlp.down_proj"`.
            Without any, it is the whole model. A name that matches nothing raises `ValueError`.

    Examples:
        >>> model = amp_regress.keep_in_fp32(model, "0")
        >>> with amp_regress.emulate("a100"), torch.autocast("cuda", torch.float16):
        ...     model[0](too_large[0]).dtype, model[1](batches[0]).dtype
        (torch.float32, torch.float16)
    """
    modules = dict(unwrapped(model).named_modules(remove_duplicate=False))
    chosen = []
    for name in names or ("",):
        if not (found := [x for path, x in modules.items() if fnmatch.fnmatchcase(path, name)]):
            kind = type(unwrapped(model)).__name__
            raise ValueError(f"keep_in_fp32: no name in {kind}.named_modules() matches {name!r}")
        chosen += found
    for module in chosen:
        if getattr(module.forward, "func", None) is not _call_in_fp32:
            dtype = _narrow_dtype_among(module.parameters())
            module.float()
            forward = functools.partial(_call_in_fp32, module.forward, dtype)
            vars(module)["forward"] = functools.update_wrapper(forward, module.forward)
    return model


def _call_in_fp32(
    forward: Callable[..., Any],
    of_weights: torch.dtype | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    inputs = tensors_in((args, kwargs))
    device = inputs[0].device.type if inputs else "cuda"
    has_autocast = torch.is_autocast_enabled(device)
    narrow = _narrow_dtype_among(inputs) or of_weights
    args, kwargs = map_tensors(lambda x: x.float() if x.dtype in _NARROW else x, (args, kwargs))
    with torch.autocast(device, enabled=False), tf32(False):
        output = forward(*args, **kwargs)
    if has_autocast or narrow is None:
        return output
    return map_tensors(lambda x: x.to(narrow) if x.dtype is torch.float32 else x, output)


def _narrow_dtype_among(tensors: Iterable[torch.Tensor]) -> torch.dtype | None:
    return next((each.dtype for each in tensors if each.dtype in _NARROW), None)
