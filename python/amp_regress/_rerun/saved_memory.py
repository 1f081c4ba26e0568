"""Copies of tensors' memory. A frozen weight is only copied if an op is about to change it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp_regress._core import checks
from amp_regress._core.first_writes import FirstWrites
from amp_regress._torch.patches import target
from amp_regress._torch.tensors import storage_id, unobserved

_SMALL_BYTES = 2**16
_RESIZE = target("torch.UntypedStorage.resize_")


class SavedMemory:
    """All of a tensor's storage. Until `copy` is called, it counts as unchanged."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.live = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.saved: torch.Tensor | None = None

    def copy(self) -> None:
        if self.saved is not None:
            return
        with unobserved():
            self.saved = self.live.to("cpu", copy=True)

    def restore(self) -> None:
        live, saved = self.live, self.saved
        if saved is None:
            return
        if live.untyped_storage().nbytes() < saved.numel():
            live.untyped_storage().resize_(saved.numel())
        # Data that is mapped from a file may be read-only.
        if not (live.is_cpu and _have_same_bytes(live, saved)):
            live.copy_(saved)


class _FrozenWeights:
    def __init__(self) -> None:
        self.writes = FirstWrites()
        self._known: dict[int, tuple[SavedMemory, int]] = {}

    def memory_of(self, weight: torch.Tensor) -> SavedMemory | None:
        """None once it has changed, as an EMA's weights do."""
        key = storage_id(weight.untyped_storage())
        if key not in self._known:
            memory = SavedMemory(weight)
            self._known[key] = memory, _digest_of(memory)
            self.writes.expect(weight, memory.copy)
        memory = self._known[key][0]
        return memory if memory.saved is None else None

    def resize(self, original: Callable[..., Any], storage: Any, *args: Any) -> Any:
        """Offloading frees a weight's memory this way, which is no op."""
        known = self._known.get(storage_id(storage))
        if known is not None:
            known[0].copy()
        return original(storage, *args)

    def warn_of_unseen_changes(self) -> None:
        with unobserved():
            known = self._known.values()
            count = sum(each.saved is None and _digest_of(each) != digest for each, digest in known)
        if count:
            warnings.warn(
                f"amp_regress: {count} parameters with requires_grad=False were changed outside "
                "PyTorch's ops, by NumPy or a custom kernel. They were not put back, and the "
                "reruns did not start alike. Make them buffers.",
                RuntimeWarning,
                stacklevel=2,
            )


_open: list[_FrozenWeights] = []


@contextlib.contextmanager
def sparing_frozen_weights() -> Iterator[None]:
    """What is saved inside has to be restored inside."""
    # FSDP frees and refills its frozen weights without any op.
    if _open or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        yield
        return
    _open.append(frozen := _FrozenWeights())
    frozen.writes.start()
    try:
        with _RESIZE.wrapped(frozen.resize):
            yield
    finally:
        frozen.writes.stop()
        _open.pop().warn_of_unseen_changes()


def saved_memory_of(tensor: torch.Tensor) -> SavedMemory:
    is_frozen = type(tensor) is torch.nn.Parameter and not tensor.requires_grad
    is_worth_sparing = _open and is_frozen and tensor.nbytes >= _SMALL_BYTES
    if not (memory := _open[0].memory_of(tensor) if is_worth_sparing else None):
        memory = SavedMemory(tensor)
        memory.copy()
    return memory


def _have_same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """torch.equal takes as long for a byte as for a word."""
    word = torch.int64 if a.numel() % 8 == 0 == a.data_ptr() % 8 and a.numel() else a.dtype
    return torch.equal(a.view(word), b.view(word))


def _digest_of(memory: SavedMemory) -> int:
    is_whole = memory.live.untyped_storage().nbytes() >= memory.live.numel()
    return checks.digest_of({"bytes": memory.live}) if is_whole else -1
