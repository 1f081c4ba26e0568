"""Lets CPU tensors pass for the GPU's: code that asks for "cuda" gets them, and sees "cuda".

The core keeps the record, by storage, and passes it on from op to op. This tells it which device
a call names, and answers a tensor's questions from it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from amp_regress._core import placement
from amp_regress._core.placement import Place, place_of, set_place
from amp_regress._emulation.devices import names_gpu, own_gpu, own_index
from amp_regress._emulation.host_scalars import ARITHMETIC, with_scalar_as_number
from amp_regress._emulation.thread import is_emulating, is_whole_command, patches
from amp_regress._errors import UnsupportedError
from amp_regress._torch.loaders import stop_pinning
from amp_regress._torch.modes import is_active, original_to, parse_to, takes_default_device
from amp_regress._torch.subclasses import tensors_inside
from amp_regress._torch.tensors import without_modes

_GPU = torch.device("cuda")
_CPU = torch.device("cpu")
_TENSOR: Any = torch.Tensor
_SHARING = (torch.as_tensor, torch.asarray, torch.sparse_coo_tensor)


class _Thread(threading.local):
    loads_data = False


_thread = _Thread()


def has_computed_on_gpu() -> bool:
    """Whether a matrix product, or arithmetic with a weight, has run on this process's GPU."""
    return placement.has_computed_on_gpu()


def placed_like(original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """For a copy that was made out of the emulation's sight."""
    set_place(copy, place_of(original))
    return copy


def count_as_gpus(model: torch.nn.Module) -> None:
    """A model that is to be judged on the emulated GPU computes there, also after `.to("cpu")`."""
    if is_emulating() and not is_whole_command():
        weights = list(model.parameters())
        if not any(map(placement.is_on_gpu, weights)):
            for tensor in (*weights, *model.buffers()):
                set_place(tensor, Place.unnamed)


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or _thread.loads_data:
        return False
    return torch.compiler.is_dynamo_compiling() or placement.is_on_gpu(tensor)


def _call_placed(func: Any, args: Any, kwargs: dict[str, Any], named: Place | None = None) -> Any:
    """Runs at the named place, and leaves new tensors there. With None, the operands decide."""
    if torch.compiler.is_dynamo_compiling():  # It cannot trace the extension, and computes nothing.
        return func(*args, **kwargs)
    return placement.call_placed(func, args, kwargs, named)


def _place_named(device: Any) -> Place | None:
    if device is None:
        return None
    if names_gpu(device):
        return Place.gpu
    return Place.host if torch.device(device).type == "cpu" else None


def _reading_device(parse: Callable[..., Any]) -> Callable[..., Any]:
    """A bare number names a device of whichever accelerator PyTorch was built for, if any."""

    def spelled_out(device: Any) -> Any:
        return f"cuda:{device}" if type(device) is int else device

    def read(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = spelled_out(kwargs["device"])
        return parse(*map(spelled_out, args[:1]), *args[1:], **kwargs)

    return read


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    copy = kwargs.pop("copy", False)
    if args and isinstance(args[-1], bool) and len(args) > 1 and isinstance(args[-2], bool):
        args, copy = args[:-1], args[-1]
    device, dtype, _, layout = _reading_device(parse_to)(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor) and _is_on_gpu(args[0]):
        device = _GPU
    place = _place_named(device)
    if place is Place.gpu:
        device = tensor.device if tensor.is_cuda else _CPU  # It may be on a real one.
    # A move between the two makes a copy, and code that saves its best weights relies on that.
    moves = tensor.is_cpu and place is not None and (place is Place.gpu) != _is_on_gpu(tensor)
    options = {"copy": copy or moves, "memory_format": layout}
    result = _call_placed(original_to, (tensor, device, dtype), options, place)
    if torch.compiler.is_dynamo_compiling():
        return result
    if place is Place.gpu:
        set_place(result, place)
    if moves and result.grad_fn is not None:
        result.grad_fn.register_hook(functools.partial(_move_gradient, place_of(tensor)))
    return result


def _move_gradient(place: Place, gradients: tuple[Any], _: object) -> tuple[torch.Tensor] | None:
    if gradients[0] is None:
        return None
    with without_modes():
        return (_call_placed(original_to, gradients, {"copy": True}, place),)


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kw: Any) -> Any:
    return _to(tensor, _GPU if device is None else device, **kw)


def _type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = tensor.type()
        return name.replace("torch.", "torch.cuda.") if _is_on_gpu(tensor) else name
    if isinstance(dtype, torch.dtype):
        return _call_placed(_TENSOR.type, (tensor, dtype, *args), kwargs)
    if isinstance(dtype, str):
        to_gpu, dtype = "cuda" in dtype, dtype.replace("torch.cuda.", "torch.")
    elif to_gpu := dtype.is_cuda is True:
        dtype = dtype.dtype
    return _to(tensor.type(dtype, *args, **kwargs), _GPU if to_gpu else _CPU)


def _type_as(tensor: torch.Tensor, other: torch.Tensor) -> Any:
    if _is_on_gpu(tensor) != _is_on_gpu(other):
        return _to(tensor, other)
    return _call_placed(_TENSOR.type_as, (tensor, other), {})


def _tolist(tensor: torch.Tensor) -> Any:
    """As on CUDA, this begins with a copy to the host, so a watch sees the values leave."""
    if tensor.is_floating_point() and _is_on_gpu(tensor):
        tensor = _to(tensor.detach(), _CPU)
    return _call_placed(_TENSOR.tolist, (tensor,), {})


def _pin(tensor: torch.Tensor, *_: Any, **__: Any) -> Any:
    if place_of(tensor) == Place.pinned:
        return tensor
    return _call_placed(original_to, (tensor,), {"copy": True}, Place.pinned)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    _TENSOR.cpu: lambda tensor, **kwargs: _to(tensor, _CPU, **kwargs),
    _TENSOR.cuda: _cuda,
    _TENSOR.device.__get__: lambda tensor: own_gpu() if _is_on_gpu(tensor) else tensor.device,
    _TENSOR.get_device: lambda tensor: own_index() if _is_on_gpu(tensor) else tensor.get_device(),
    _TENSOR.is_cpu.__get__: lambda tensor: tensor.is_cpu and not _is_on_gpu(tensor),
    _TENSOR.is_cuda.__get__: lambda tensor: tensor.is_cuda or _is_on_gpu(tensor),
    _TENSOR.is_pinned: lambda tensor, *_, **__: place_of(tensor) == Place.pinned,
    _TENSOR.pin_memory: _pin,
    _TENSOR.tolist: _tolist,
    _TENSOR.type: _type,
    _TENSOR.type_as: _type_as,
    parse_to: _reading_device(parse_to),
    torch.device: _reading_device(torch.device),
}


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    place = _place_named(device)
    if kwargs.get("pin_memory") and place is not Place.gpu:
        return _call_placed(func, args, {**kwargs, "pin_memory": False}, Place.pinned)
    if place is None:
        if func in ARITHMETIC:
            func, args = with_scalar_as_number(func, args)
        return _call_placed(func, args, kwargs)
    result = _call_placed(func, args, {**kwargs, "device": _CPU}, place)
    # These keep their argument's memory, because to them the device is the same.
    if place is Place.gpu and args and isinstance(args[0], np.ndarray) and func in _SHARING:
        return result.clone()
    return _to(result, device) if func in _SHARING else result


class _Placement(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            # Other libraries wrap Tensor.to, and PyTorch then hands us their wrapper.
            if (handler := _to if func is _TENSOR.to else _HANDLERS.get(func)) is not None:
                return handler(*args, **(kwargs or {}))
            return _call(func, args, kwargs or {})
        except NotImplementedError as error:
            start, found, rest = str(error).partition(" with arguments from the 'CPU' backend")
            if found and "CUDA" in rest.partition("\n")[0]:
                raise UnsupportedError(
                    f"{start}: it has only a CUDA kernel, and emulate() cannot run those. "
                    "Use the same computation in PyTorch's own ops, or a real GPU."
                ) from None
            raise


@contextlib.contextmanager
def placing() -> Iterator[None]:
    with contextlib.nullcontext() if is_active(_Placement) else _Placement():
        yield


@patches.wrap("torch.autograd._engine_run_backward")
def _in_the_mode(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch suspends a mode inside `backward()`, where hooks and checkpoint replays need it."""
    with placing():
        return original(*args, **kwargs)


def _on_shards(original: Callable[..., Any], owner: Any, op: Any, args: Any, *rest: Any) -> Any:
    """A shard draws from the GPU's generator, in which DTensor gives each rank its own place."""
    for argument in args:
        if (mesh := getattr(argument, "device_mesh", None)) and mesh.device_type == "cuda":
            for shard in tensors_inside(argument):
                if placement.is_on_gpu(shard):
                    set_place(shard, Place.gpu)
    return _in_the_mode(original, owner, op, args, *rest)


if torch.distributed.is_available():
    # It is suspended inside an op too, where DTensor makes tensors on its mesh's device.
    _DTENSOR = "torch.distributed.tensor._dispatch.OpDispatcher"
    patches.wrap(f"{_DTENSOR}._dispatch_get_local_results_slow_path")(_on_shards)
    patches.wrap(f"{_DTENSOR}._dispatch_fast_path_python_tail")(_in_the_mode)


@patches.wrap("torch.Tensor._make_wrapper_subclass")
def _make_wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A subclass takes its device from the tensor that it wraps, and no mode sees it being made."""
    if names_gpu(kwargs.get("device")):
        kwargs["device"] = _CPU
    is_gpu = [type(each) is type(_GPU) and names_gpu(each) for each in args]
    return original(*(_CPU if gpu else x for x, gpu in zip(args, is_gpu, strict=True)), **kwargs)


@patches.wrap("torch.utils._device.DeviceContext.__torch_function__")
def _default_device(
    original: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), kw: Any = None
) -> Any:
    """This mode puts itself beneath all others, so ours never sees the device that it fills in."""
    if names_gpu(mode.device):
        kw = kw or {}
        if takes_default_device(func) and kw.get("device") is None:
            with placing():
                return func(*args, **{**kw, "device": _GPU})
        return func(*args, **kw)
    return original(mode, func, types, args, kw)


@patches.wrap("torch._subclasses.meta_utils.MetaTensorDescriber.describe_tensor")
def _describe_for_tracing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Autograd aborts on a fake CUDA tensor where there is no CUDA."""
    with without_modes():
        return original(*args, **kwargs)


@patches.wrap("torch.utils.checkpoint._default_meta_extractor")
def _describe_saved(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
    """A replay is compared with the forward pass, where this runs out of the mode, in an op."""
    with without_modes():
        return original(tensor)


@patches.wrap("torch.autograd.graph.save_on_cpu.__init__")
def _save_unpinned(
    original: Callable[..., Any], hooks: Any, pin_memory: bool = False, device_type: str = "cuda"
) -> None:
    original(hooks, False, device_type)


@patches.wrap("torch.nn.utils.rnn._packed_sequence_init_args")
def _pack(original: Callable[..., Any], data: Any, batch_sizes: Any = None, *args: Any) -> Any:
    """Its kernel leaves the sizes on the host, and this checks that they are there."""
    if batch_sizes is not None:
        set_place(batch_sizes, Place.host)
    return original(data, batch_sizes, *args)


@patches.wrap("torch.utils.data.dataloader._BaseDataLoaderIter.__init__")
def _load_unpinned(original: Callable[..., Any], iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    stop_pinning(iterator)


@patches.wrap("torch.utils.data._utils.worker._worker_loop")
def _load_on_host(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A forked worker inherits the emulation, and allocates each batch on its samples' device."""
    _thread.loads_data = True
    original(*args, **kwargs)


@patches.wrap("torch.nn.DataParallel.forward")
def _on_one_gpu(_: Any, parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
    return parallel.module(*args, **kwargs)
