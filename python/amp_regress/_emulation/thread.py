"""The GPU that this thread emulates, and the patches that go with it."""

import contextlib
import threading
from collections.abc import Iterator

from amp_regress._core import Gpu
from amp_regress._core.placement import this_thread
from amp_regress._torch.patches import PatchSet


class _Thread(threading.local):
    gpu: Gpu | None = None


_thread = _Thread()
patches = PatchSet()


def is_emulating() -> bool:
    return _thread.gpu is not None


def is_whole_command() -> bool:
    """A checked command is emulated from its start, so its tensors can begin on the host."""
    return this_thread().unnamed_is_host


def emulated_gpu() -> Gpu:
    assert _thread.gpu is not None
    return _thread.gpu


@contextlib.contextmanager
def patched_for(gpu: Gpu, whole_command: bool) -> Iterator[None]:
    outer, was_whole = _thread.gpu, is_whole_command()
    _thread.gpu, this_thread().unnamed_is_host = gpu, whole_command
    try:
        with patches.applied() if outer is None else contextlib.nullcontext():
            yield
    finally:
        _thread.gpu, this_thread().unnamed_is_host = outer, was_whole
