"""Answers torch.cuda's questions as the emulated GPU would."""

import torch

from amp_regress import _patches

_patches.replace(torch.cuda, "is_available", lambda: True)
_patches.replace(torch.cuda, "device_count", lambda: 1)
_patches.replace(torch.cuda, "current_device", lambda: 0)
_patches.replace(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
_patches.replace(torch.cuda, "is_current_stream_capturing", lambda: False)
_patches.replace(torch.cuda, "get_device_name", lambda *_: _patches.gpu().name)
_patches.replace(torch.cuda, "get_device_capability", lambda *_: _patches.gpu().capability)
