"""The GPU that this thread emulates, and the patches that go with it."""

import contextlib
import threading
from collections.abc import Iterator

from amp_regress._core import Gpu
from amp_regress._torch.patches import PatchSet


class _Thread(threading.local):
    gpu: Gpu | None = None


_thread = _Thread()
patches = PatchSet()


def is_emulating() -> bool:
    return _thread.gpu is not None


def emulated_gpu() -> Gpu:
    assert _thread.gpu is not None
    return _thread.gpu


@contextlib.contextmanager
def patched_for(gpu: Gpu) -> Iterator[None]:
    outer, _thread.gpu = _thread.gpu, gpu
    try:
        with patches.applied() if outer is None else contextlib.nullcontext():
            yield
    finally:
        _thread.gpu = outer
