"""The parts of bitsandbytes' and DeepSpeed's optimisers that would need CUDA or its compiler.

The rest of bitsandbytes has kernels for the CPU, and the rest of DeepSpeed is PyTorch's ops.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_regress._emulation import stand_ins
from amp_regress._emulation.thread import is_emulating, patches
from amp_regress._errors import UnsupportedError

_BITSANDBYTES = "bitsandbytes.functional"


@patches.wrap_once_imported(_BITSANDBYTES, "get_paged")
def _in_plain_memory(original: Callable[..., Tensor], *shape: int, **options: Any) -> Tensor:
    """Paging moves a state between the GPU and the host, and changes none of its values."""
    if not is_emulating():
        return original(*shape, **options)
    state: Any = torch.zeros(shape, **{"device": "cuda"} | options)
    state.is_paged = False
    return state  # type: ignore[no-any-return]


@patches.wrap_once_imported(_BITSANDBYTES, "fill")
def _fill(original: Callable[..., Any], state: Tensor, value: float, *a: Any, **k: Any) -> Any:
    return state.fill_(value) if is_emulating() else original(state, value, *a, **k)


def _adam(
    tensors: tuple[Tensor, ...],
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    *,
    is_adamw: bool,
    corrects_bias: bool,
) -> None:
    """As both of DeepSpeed's kernels do, it computes in fp32 and rounds each tensor once."""
    weight, gradient, mean, square = (each.detach().float() for each in tensors)
    if decay and not is_adamw:
        gradient = gradient.add(weight, alpha=decay)
    mean.mul_(betas[0]).add_(gradient, alpha=1 - betas[0])
    square.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
    first, second = (1 - beta**step if corrects_bias else 1 for beta in betas)
    update = mean / first / (square.sqrt() / math.sqrt(second) + eps)
    if decay and is_adamw:
        update.add_(weight, alpha=decay)
    weight.add_(update, alpha=-lr)
    for narrow, wide in zip(tensors, (weight, None, mean, square), strict=True):
        if wide is not None and narrow.dtype != torch.float32:
            narrow.detach().copy_(wide)


def _multi_tensor_adam(chunk: int, flag: Tensor, lists: list[list[Tensor]], *numbers: Any) -> None:
    lr, beta1, beta2, eps, step, mode, corrects_bias, decay = numbers
    for gradient, weight, mean, square in zip(*lists, strict=True):
        settings = step, lr, (beta1, beta2), eps, decay
        tensors = weight, gradient, mean, square
        _adam(tensors, *settings, is_adamw=mode == 1, corrects_bias=corrects_bias)


class _CpuAdam:
    """The extension that ZeRO-Offload would compile."""

    def __init__(self) -> None:
        self._is_adamw: dict[int, bool] = {}

    def create_adam(self, number: int, *settings: Any) -> None:
        self._is_adamw[number] = settings[5]

    def destroy_adam(self, number: int) -> None:
        self._is_adamw.pop(number, None)

    def adam_update(self, number: int, step: int, *arguments: Any) -> None:
        lr, beta1, beta2, eps, decay, corrects_bias, *tensors = arguments
        settings = step, lr, (beta1, beta2), eps, decay
        _adam(
            tuple(tensors), *settings, is_adamw=self._is_adamw[number], corrects_bias=corrects_bias
        )

    def adam_copy_supported(self) -> bool:
        return False

    adam_grad_scale_supported = adam_copy_supported


_EXTENSIONS: dict[str, Callable[[], object]] = {
    "fused_adam": lambda: types.SimpleNamespace(multi_tensor_adam=_multi_tensor_adam),
    "cpu_adam": _CpuAdam,
}


def _load(original: Callable[..., Any], builder: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_emulating():
        return original(builder, *args, **kwargs)
    if builder.name not in _EXTENSIONS:
        raise UnsupportedError(
            f"emulate() cannot run DeepSpeed's {builder.name} extension. Use its Adam or AdamW, an "
            "optimiser from torch.optim, or a real GPU."
        )
    stand_ins.note(f"PyTorch's ops ran in place of DeepSpeed's {builder.name} kernel.")
    return _EXTENSIONS[builder.name]()


for _name in ("FusedAdam", "CPUAdam", "FusedLamb", "FusedLion", "CPULion", "CPUAdagrad"):
    patches.wrap_once_imported("deepspeed.ops.op_builder", f"{_name}Builder.load")(_load)
