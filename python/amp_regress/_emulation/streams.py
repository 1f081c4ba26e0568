"""Streams and events. Ops finish before they return, so there is nothing to wait for."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from amp_regress._emulation.devices import names_gpu, own_gpu, own_index
from amp_regress._emulation.thread import patches

_CUDA_EVENT, _CUDA_STREAM = torch.cuda.Event, torch.cuda.Stream


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _of_the_host(base: Any) -> Any:
    """What PyTorch's C++ gets if one of ours is passed to it."""

    class OfTheHost(base):  # type: ignore[misc]
        __eq__, __hash__ = object.__eq__, object.__hash__
        __ne__ = object.__ne__
        device = property(lambda _: own_gpu())
        synchronize = _nothing

        def __new__(cls, *_: Any, **__: Any) -> Any:
            return base.__new__(cls, "cpu")

        def query(self) -> bool:
            return True

    return OfTheHost


class _Event(_of_the_host(torch.Event)):  # type: ignore[misc]
    """The time at which it was recorded."""

    __class__: Any = _CUDA_EVENT  # For isinstance. The real class cannot be made without a driver.
    wait = _nothing
    seconds = float("nan")

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event.seconds - self.seconds)


class _Stream(_of_the_host(torch.Stream)):  # type: ignore[misc]
    __class__: Any = _CUDA_STREAM
    __exit__ = wait_event = wait_stream = _nothing
    cuda_stream = priority = stream_id = 0
    device_index = property(lambda _: own_index())
    device_type = 1  # CUDA, in c10::DeviceType.

    def __enter__(self) -> "_Stream":
        return self

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


def _for_the_gpu(ours: type) -> Callable[..., Any]:
    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        return ours() if device is None or names_gpu(device) else original(*args, **kwargs)

    return make


_STREAM = _Stream()
for _module in ("torch.accelerator", "torch.cuda"):
    patches.replace(_module, current_stream=lambda *_, **__: _STREAM, set_stream=_nothing)
patches.replace(
    "torch.cuda",
    Event=_Event,
    Stream=_Stream,
    default_stream=lambda *_, **__: _STREAM,
    stream=lambda stream: contextlib.nullcontext(),
)
patches.replace("torch.Tensor", record_stream=_nothing)
patches.wrap("torch.Event")(_for_the_gpu(_Event))
patches.wrap("torch.Stream")(_for_the_gpu(_Stream))
