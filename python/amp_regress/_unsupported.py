"""Stops what would need a real GPU, or would get around the emulated arithmetic."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.cuda.jiterator

# Optimisers import this on first use anyway. Here it cannot take the emulated GPU for a real one.
from torch._dynamo import eval_frame
from torch._subclasses import fake_tensor

from amp_regress import _patches
from amp_regress._errors import UnsupportedError


def _refuse(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(message)

    return refuse


_refuse_compiled = _refuse(
    "torch.compile generates kernels of its own, which emulate() cannot give the GPU's arithmetic. "
    "Call the uncompiled model, or run it eagerly with torch.compiler.set_stance('force_eager')."
)
_refuse_kernel = _refuse(
    "emulate() cannot run custom CUDA or Triton kernels. "
    "Use the same computation in PyTorch's own ops, or a real GPU."
)
_refuse_graph = _refuse("emulate() cannot capture CUDA graphs. Run the step eagerly.")
_refuse_fake_mode = _refuse(
    "CppFakeTensorMode would switch the emulated arithmetic off as it ends. "
    "Use FakeTensorMode, or enter it outside emulate()."
)


@_patches.wrap(eval_frame, "_callback_from_stance")
def _start_compiled(original: Callable[..., Any], callback: Any) -> Any:
    """Dynamo gets a compiler that refuses, and that none of its cached code belongs to.

    So a compiled function stops when it is called. Libraries compile some as they load.
    """
    compiler = original(callback)
    return _refuse_compiled if compiler else compiler


def check_thread_has_gpu() -> None:
    if not torch.cuda.is_available():
        raise UnsupportedError(
            "emulate() acts on the thread that enters it, and this one has no GPU. "
            "Enter emulate() on this thread too."
        )


def _start_cuda(original: Callable[[], None]) -> Callable[[], None]:
    """Whatever else reaches for the driver comes through here."""

    def start() -> None:
        if _patches.emulating():
            raise UnsupportedError(
                "this call needs CUDA itself, and emulate() has only the GPU's arithmetic. "
                "The traceback shows the call."
            )
        check_thread_has_gpu()
        original()

    return start


_patches.substitute(torch.cuda, "_lazy_init", _start_cuda)
_patches.replace(torch.cuda, _compile_kernel=_refuse_kernel, make_graphed_callables=_refuse_graph)
_patches.wrap_class(torch.cuda, "CUDAGraph", _refuse_graph)
_patches.replace(torch.cuda.jiterator._JittedFunction, __call__=_refuse_kernel)
_patches.replace("triton.runtime.jit:JITFunction", run=_refuse_kernel)
_patches.replace("triton.runtime.autotuner:Autotuner", run=_refuse_kernel)
if cpp_fake_mode := getattr(fake_tensor, "CppFakeTensorMode", None):
    _patches.replace(cpp_fake_mode, __enter__=_refuse_fake_mode)
