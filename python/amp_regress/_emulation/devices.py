"""Which GPUs an emulating process has: one, or under a launcher one for each local process."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from amp_regress._emulation.thread import is_whole_command, patches
from amp_regress._emulation.variables import variable
from amp_regress._errors import UnsupportedError

# How many the program has asked for. It is in the environment, so that its children have as many.
_ASKED_FOR = "AMP_REGRESS_GPU_COUNT"
_spawned_as: int | None = None


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _visible_count() -> int:
    """CUDA reads the list up to the first entry that names no device."""
    if not is_whole_command():
        return 1
    entries = (each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(","))
    names = itertools.takewhile(lambda x: x.isdigit() or x.startswith(("GPU-", "MIG-")), entries)
    return len(list(names))


def gpu_count() -> int:
    if (visible := _visible_count()) == 0:
        return 0
    launched = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE")
    processes = int(launched or (distributed.get_world_size() if _has_group() else 1))
    return max(visible, processes, int(os.environ.get(_ASKED_FOR, 1)))


def own_index() -> int:
    if "LOCAL_RANK" in os.environ:
        return max(int(os.environ["LOCAL_RANK"]), 0)
    if _spawned_as is not None:
        return _spawned_as
    return distributed.get_rank() % max(gpu_count(), 1) if _has_group() else 0


def own_gpu() -> torch.device:
    """Every GPU tensor of this process says that it is here, whichever GPU it was asked for on."""
    return torch.device("cuda", own_index())


def names_gpu(device: object) -> bool:
    if type(device) is int:
        device = torch.device("cuda", device)
    elif isinstance(device, str):
        device = torch.device(device)
    if not isinstance(device, torch.device) or device.type != "cuda":
        return False
    if _visible_count() == 0:
        raise RuntimeError("No CUDA GPUs are available")
    if device.index and device.index != own_index() and device.index >= (count := gpu_count()):
        there_are = "one GPU, cuda:0" if count == 1 else f"{count} GPUs, one for each process"
        raise UnsupportedError(f"there is no {device}: emulate() has {there_are}")
    return True


def index_of(device: Any) -> int:
    """For a query about a GPU, which may leave it out."""
    if device is None or device == -1:
        return own_index()
    if not names_gpu(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    index: int | None = device if type(device) is int else torch.device(device).index
    return own_index() if index is None else index


def _run_spawned(function: Callable[..., Any], index: int, *args: Any) -> Any:
    global _spawned_as
    _spawned_as = index
    return function(index, *args)


@patches.wrap("torch.multiprocessing.start_processes")
def _spawn(
    original: Callable[..., Any], fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **named: Any
) -> Any:
    with variable(_ASKED_FOR, str(max(nprocs, gpu_count()))):
        own = functools.partial(_run_spawned, fn) if nprocs > 1 else fn
        return original(own, args, nprocs, *more, **named)


@patches.wrap_once_imported("lightning.fabric.utilities.device_parser", "_sanitize_gpu_ids")
@patches.wrap_once_imported("lightning_fabric.utilities.device_parser", "_sanitize_gpu_ids")
def _provide(original: Callable[..., Any], gpus: list[int], *args: Any, **kwargs: Any) -> Any:
    """Lightning looks for its GPUs before it starts a process for each."""
    if is_whole_command():
        os.environ[_ASKED_FOR] = str(max(gpu_count(), max(gpus) + 1))
    return original(gpus, *args, **kwargs)
