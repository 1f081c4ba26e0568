"""Has libraries take their PyTorch path where they would fetch CUDA binaries from the Hub."""

import contextlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from amp_regress._emulation import stand_ins
from amp_regress._emulation.devices import gpu_count
from amp_regress._emulation.thread import is_emulating, patches
from amp_regress._emulation.variables import variable
from amp_regress._errors import UnsupportedError

_TRANSFORMERS = "transformers.integrations.hub_kernels"
# The user's own value of USE_HUB_KERNELS, which a child process could not otherwise tell from ours.
_AS_GIVEN = "AMP_REGRESS_USE_HUB_KERNELS"
_ASKERS = ("from_pretrained", "lazy_load_kernel")


class _Thread(threading.local):
    loads_with_kernels = False


_thread = _Thread()


def _note_switched_off() -> None:
    if gpu_count() > 0:
        stand_ins.note(
            "Kernels from the Hugging Face Hub were switched off, because they are CUDA binaries. "
            "The library's PyTorch code ran in their place, and may round differently."
        )


def _has_kernel_layers(model: Any) -> bool:
    marks = ("kernel_layer_name", "_hidden_kernels", "_kernel_funcs")
    return any(hasattr(module, mark) for module in model.modules() for mark in marks)


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    given = os.environ.get(_AS_GIVEN) or os.environ.get("USE_HUB_KERNELS", "YES")
    with (
        variable(_AS_GIVEN, given),
        variable("USE_HUB_KERNELS", "NO"),
        variable("DIFFUSERS_GGUF_CUDA_KERNELS", "false"),
    ):
        yield


patches.meanwhile(_switched_off)


@patches.wrap_once_imported(_TRANSFORMERS, "_kernels_enabled")
def _are_enabled(original: Callable[[], bool]) -> bool:
    """The program may have set the variable again. Who asks tells whether the answer matters."""
    is_wanted = original() or os.environ.get(_AS_GIVEN, "").upper() in ("1", "ON", "TRUE", "YES")
    if is_wanted and sys.modules[_TRANSFORMERS].is_kernels_available():
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        caller = next(x for x in frames if x.f_code.co_name in _ASKERS or x.f_back is None)
        if caller.f_code.co_name == "from_pretrained":
            _thread.loads_with_kernels = caller.f_locals.get("use_kernels") is not False
        else:
            _note_switched_off()
    return False


@patches.wrap_once_imported("transformers.modeling_utils", "PreTrainedModel.set_use_kernels")
def _use_none(
    original: Callable[..., Any], model: Any, use_kernels: Any, *args: Any, **kwargs: Any
) -> Any:
    """With the variable alone, a call that asks for them would raise."""
    is_wanted, _thread.loads_with_kernels = use_kernels or _thread.loads_with_kernels, False
    if is_wanted and _has_kernel_layers(model):
        _note_switched_off()
    return original(model, False, *args, **kwargs)


@patches.wrap_once_imported("kernels", "kernelize")
def _keep_layers(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Its own switch is read once, at import, and would outlast the emulation."""
    if not is_emulating():
        return original(model, *args, **kwargs)
    if _has_kernel_layers(model):
        _note_switched_off()
    return model


@patches.wrap_once_imported(
    "transformers.utils.import_utils", "is_flash_attn_kernel_fallback_available"
)
def _has_no_fallback(*_: Any, **__: Any) -> bool:
    return False


@patches.wrap_once_imported("kernels", "get_kernel")
def _refuse(original: Callable[..., Any], repo_id: str, *args: Any, **kwargs: Any) -> Any:
    """A kernel that is asked for by name has no PyTorch path."""
    if not is_emulating() or kwargs.get("backend") == "cpu":
        return original(repo_id, *args, **kwargs)
    raise UnsupportedError(
        f"emulate() cannot run the Hub kernel {repo_id}, which is built for CUDA. Choose the "
        'library\'s PyTorch path, such as attn_implementation="sdpa", or a real GPU.'
    )
