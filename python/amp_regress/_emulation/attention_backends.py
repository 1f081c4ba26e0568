"""Answers torch.backends.cuda's questions about attention backends for the emulated GPU."""

import functools
import warnings
from typing import Any

from torch.nn.attention import SDPBackend

from amp_regress._emulation.thread import patches
from amp_regress._torch.attention import refusal_by


def _can_use(backend: SDPBackend, params: Any, debug: bool = False) -> bool:
    refusal = refusal_by(backend, params)
    if refusal and debug:
        warnings.warn(refusal, stacklevel=2)
    return refusal is None


patches.replace(
    "torch.backends.cuda",
    can_use_cudnn_attention=functools.partial(_can_use, SDPBackend.CUDNN_ATTENTION),
    can_use_efficient_attention=functools.partial(_can_use, SDPBackend.EFFICIENT_ATTENTION),
    can_use_flash_attention=functools.partial(_can_use, SDPBackend.FLASH_ATTENTION),
    is_flash_attention_available=lambda: True,
)
