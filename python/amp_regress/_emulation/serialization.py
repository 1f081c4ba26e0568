"""Keeps a tensor's device when it is saved, pickled, or sent to another process."""

from collections.abc import Callable
from typing import Any

from amp_regress._core.placement import Place, place_of, set_place
from amp_regress._emulation.devices import gpu_count, own_gpu
from amp_regress._emulation.thread import is_whole_command, patches


@patches.wrap("torch.serialization.location_tag")
def _tag(original: Callable[..., Any], storage: Any) -> Any:
    """What `emulate` saves also has to load outside it, where there is no GPU."""
    is_on_gpu = is_whole_command() and place_of(storage) == Place.gpu
    return str(own_gpu()) if is_on_gpu else original(storage)


@patches.wrap("torch.serialization.default_restore_location")
def _restore(original: Callable[..., Any], storage: Any, location: str) -> Any:
    if not location.startswith("cuda") or gpu_count() == 0:
        return original(storage, location)
    moved = original(storage, "cpu").clone()  # It may be a file that is mapped.
    set_place(moved, Place.gpu)
    return moved


@patches.wrap("torch.UntypedStorage.share_memory_", all_threads=True)
def _share(original: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
    """Shared memory comes with an allocator of its own, which would lose the place."""
    place = place_of(storage)
    shared = original(storage, *args, **kwargs)
    if place != Place.unnamed:
        set_place(storage, place)
    return shared


@patches.wrap("torch.multiprocessing.reductions.reduce_storage", all_threads=True)
def _send(original: Callable[..., Any], storage: Any) -> Any:
    reduced = _share(original, storage)
    return (_receive, reduced) if place_of(storage) == Place.gpu else reduced


def _receive(rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    storage = rebuild(*args)
    set_place(storage, Place.gpu)
    return storage
