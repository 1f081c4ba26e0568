"""Stops what would need a real GPU, or would get around the emulated arithmetic."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from amp_regress._emulation.thread import is_emulating, patches
from amp_regress._errors import UnsupportedError
from amp_regress._torch.patches import target


def _refuse(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(message)

    return refuse


refuse_driver_call = _refuse(
    "this call needs CUDA itself, and emulate() has only the GPU's arithmetic. "
    "The traceback shows the call."
)
_refuse_kernel = _refuse(
    "emulate() cannot run custom CUDA kernels. "
    "Use the same computation in PyTorch's own ops, or a real GPU."
)
_refuse_fake_mode = _refuse(
    "CppFakeTensorMode would switch the emulated arithmetic off as it ends. "
    "Use FakeTensorMode, or enter it outside emulate()."
)


def check_thread_has_gpu() -> None:
    if not torch.cuda.is_available():
        raise UnsupportedError(
            "emulate() acts on the thread that enters it, and this one has no GPU. "
            "Enter emulate() on this thread too."
        )


@patches.wrap("torch.cuda._lazy_init", all_threads=True)
def _start_cuda(original: Callable[[], None]) -> None:
    """Whatever else reaches for the driver comes through here."""
    if is_emulating():
        refuse_driver_call()
    check_thread_has_gpu()
    original()


patches.replace("torch.cuda", _compile_kernel=_refuse_kernel)
patches.replace("torch.cuda.jiterator._JittedFunction", __call__=_refuse_kernel)
_FAKE_MODE = target("torch._subclasses.fake_tensor.CppFakeTensorMode.__enter__", since="2.16")
patches.wrap(_FAKE_MODE)(_refuse_fake_mode)
