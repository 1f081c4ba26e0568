"""Answers for torch.cuda and torch.accelerator as a machine with the emulated GPU would."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from amp_regress._emulation.devices import gpu_count, index_of, own_index
from amp_regress._emulation.thread import emulated_gpu, patches
from amp_regress._emulation.unsupported import refuse_driver_call


def _select(device: Any) -> None:
    index_of(device)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _Runtime:
    """What `torch.cuda.cudart()` gives. Scripts use it to start a profiler."""

    cudaProfilerStart = cudaProfilerStop = _always(0)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return refuse_driver_call


_IN_BOTH_MODULES: dict[str, Callable[..., Any]] = {
    "device_count": gpu_count,
    "empty_cache": _nothing,
    "is_available": lambda: gpu_count() > 0,
    "reset_accumulated_memory_stats": _nothing,
    "reset_peak_memory_stats": _nothing,
    "synchronize": _nothing,
}

patches.replace(
    "torch.accelerator",
    **_IN_BOTH_MODULES,
    current_accelerator=lambda check_available=False: (
        None if check_available and gpu_count() == 0 else torch.device("cuda")
    ),
    current_device_index=own_index,
    set_device_index=_select,
)
patches.replace(
    "torch.cuda",
    **_IN_BOTH_MODULES,
    _exchange_device=_always(0),
    _maybe_exchange_device=_always(0),
    current_device=own_index,
    init=_nothing,
    ipc_collect=_nothing,
    # As on the real cards, the plain question counts bf16 in software too.
    is_bf16_supported=lambda including_emulation=True: (
        including_emulation or emulated_gpu().capability >= (8, 0)
    ),
    memory_summary=_always("An emulated GPU keeps no account of its memory."),
    set_device=_select,
    set_per_process_memory_fraction=_nothing,
)
patches.replace("torch.cuda.nvtx", mark=_nothing, range_pop=_nothing, range_push=_nothing)
patches.replace("torch.cuda.nvtx", range_start=_always(0), range_end=_nothing)
patches.replace("torch.cuda.memory", _record_memory_history=_nothing)
patches.replace(
    "torch.cuda",
    cudart=_always(_Runtime()),
    get_sync_debug_mode=_always(0),
    set_sync_debug_mode=_nothing,
)
patches.replace("torch.cuda.profiler", start=_nothing, stop=_nothing)


@patches.wrap("torch.autograd.profiler.profile.__init__")
def _profile_the_host(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It would print a stack for each CUDA event that it cannot record."""
    if kwargs.get("use_cuda") or kwargs.get("use_device") == "cuda":
        kwargs |= {"use_cuda": False, "use_device": None, "use_cpu": True}
    original(*args, **{key: x for key, x in kwargs.items() if key != "use_cuda"})


patches.replace("torch.backends.cudnn", is_acceptable=_always(False))
# Only to have it put back: it remembers the first accelerator that it hears of.
patches.substitute("torch.utils.checkpoint.DefaultDeviceType._default_device_type", lambda x: x)
