"""Confirms a finding by separate runs in fp32, which owe nothing to the shadow."""

import copy
import re

import torch

import amp_regress
from ci.checks.breadth.architecture import Architecture

# Below the first, a sound attention block in fp32 may halve the gap too.
_NOTABLE_GAP, _RUINOUS_GAP = 0.01, 0.2


def _gradients(
    architecture: Architecture, model: torch.nn.Module, dtype: torch.dtype, in_fp32: str = ""
) -> torch.Tensor:
    """Without dropout, whose masks depend on the dtype."""
    torch.manual_seed(0)
    model = copy.deepcopy(model).eval()
    model.zero_grad()
    if in_fp32:
        amp_regress.keep_in_fp32(model, in_fp32)
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        loss = architecture.loss(model, "cuda")
    loss.backward()  # type: ignore[no-untyped-call]
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()]
    )


def is_confirmed(
    architecture: Architecture, model: torch.nn.Module, dtype: torch.dtype, module: str
) -> bool:
    """The gradients are far from fp32's, or that module makes half of a notable gap."""
    in_every_layer = re.sub(r"\.\d+\.", ".*.", module)
    with amp_regress.emulate("a100"):
        exact = _gradients(architecture, model, torch.float32)
        gap, left = (
            (_gradients(architecture, model, dtype, in_fp32) - exact).norm() / exact.norm()
            for in_fp32 in ("", in_every_layer)
        )
    return bool(gap >= _RUINOUS_GAP or (gap >= _NOTABLE_GAP and left <= gap / 2))
