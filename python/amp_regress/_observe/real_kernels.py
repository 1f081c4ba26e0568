"""Checks what each Triton kernel writes on a real GPU, where no watch can see inside it.

A launch that makes non-finite values is run again under emulation, which gives the watch the line.
This file has been tested with a stand-in, and has never run on a GPU.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from amp_regress._core import Gpu, nearest_emulated_gpu, real_gpu
from amp_regress._emulation import triton_kernels
from amp_regress._emulation.context import current_emulation, emulate
from amp_regress._errors import UnsupportedError
from amp_regress._kernels import front_end
from amp_regress._kernels.launch import tensor_of
from amp_regress._torch.modes import is_tracing
from amp_regress._torch.patches import target
from amp_regress._torch.tensors import plain_tensors, storage_id, unobserved

_RUN = target("triton.runtime.jit.JITFunction.run")
_TIME = target("triton.runtime.autotuner.Autotuner._bench")


@contextlib.contextmanager
def checked_launches() -> Iterator[None]:
    is_timing = False

    def time(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_timing
        is_timing = True
        try:
            return original(*args, **kwargs)
        finally:
            is_timing = False

    def run(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        launch = functools.partial(original, function, *args, **kwargs)
        if is_timing or kwargs["warmup"] or current_emulation() or is_tracing() or _is_capturing():
            return launch()
        grid, _ = kwargs.pop("grid"), kwargs.pop("warmup")
        return _checked(launch, function, grid, args, kwargs)

    with _RUN.wrapped(run), _TIME.wrapped(time):
        yield


def _is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _checked(launch: Callable[[], Any], function: Any, grid: Any, args: Any, kwargs: Any) -> Any:
    capability = torch.cuda.get_device_capability()
    gpu = nearest_emulated_gpu(real_gpu(0, torch.cuda.get_device_name(), capability))
    try:
        call = front_end.bind(function, capability, args, kwargs)
    except Exception:  # Such as on an AMD card. If the call is wrong, Triton says so itself.
        return launch()
    tensors = [tensor_of(value) for _, value in call.parameters]
    written = [x for i, x in enumerate(tensors) if x is not None and i in call.kernel.written]
    with unobserved():
        before = {_key(each): _copy(each.untyped_storage(), each.device) for each in written}
    result = launch()
    with unobserved():
        spoiled = [x.data for x in written if _is_spoiled(x, _on(before[_key(x)], x))]
    if spoiled:
        given = [x.data for x in tensors if x is not None and _key(x) not in before]
        with plain_tensors():
            witness = _first_bad_element(given)
            if witness is None and gpu is not None:
                witness = _replayed(call, grid, gpu, before)
            for output in spoiled if witness is not None else ():
                _trace_back(output, witness)
    return result


def _key(tensor: torch.Tensor) -> int:
    return storage_id(tensor.untyped_storage())


def _copy(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device, copy=True).untyped_storage()


def _on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _bad_elements(tensor: torch.Tensor) -> torch.Tensor:
    """In fp32, kernels write -inf on purpose, as for the maximum of a masked row."""
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor.new_zeros(1, dtype=torch.bool)
    return ~tensor.isfinite() if tensor.itemsize == 2 else tensor.isnan() | tensor.isposinf()


def _is_spoiled(after: torch.Tensor, before: torch.Tensor) -> bool:
    return bool((_bad_elements(after) & ~_bad_elements(before)).any())


def _first_bad_element(tensors: Iterable[torch.Tensor], counts_masks: bool = False) -> Any:
    with unobserved():
        for tensor in tensors:
            if (bad := _bad_elements(tensor)).any():
                bad = bad if counts_masks else bad & ~tensor.isneginf()
                if len(places := bad.nonzero()):
                    return tensor[tuple(places[0].tolist())]
    return None


def _replayed(
    call: front_end.Call, grid: Any, gpu: Gpu, before: dict[int, torch.UntypedStorage]
) -> torch.Tensor | None:
    """Returns a non-finite element of what it wrote, whose origin the watch then knows."""
    copies: dict[int, torch.UntypedStorage] = {}
    parameters, outputs = [], []
    with unobserved():
        for name, value in call.parameters:
            if (tensor := tensor_of(value)) is None:
                parameters.append((name, value))
                continue
            if (key := _key(tensor)) not in copies:
                source = before.get(key, tensor.untyped_storage())
                copies[key] = _copy(source, torch.device("cpu"))
            parameters.append((name, copy := _on(copies[key], tensor)))
            outputs += [copy] if key in before else []
    try:
        with emulate(gpu):
            triton_kernels.run(dataclasses.replace(call, parameters=parameters), grid)
    except (UnsupportedError, IndexError) as error:
        warnings.warn(
            f"{call.name} wrote non-finite values, and its replay stopped: {error}", stacklevel=1
        )
        return None
    return _first_bad_element(outputs, counts_masks=True)  # type: ignore[no-any-return]


def _trace_back(output: torch.Tensor, witness: torch.Tensor) -> None:
    """It changes no bit. The watch takes an op's result to come from its non-finite input."""
    never = output.new_zeros(1, dtype=torch.bool)
    output.copy_(torch.where(never, witness.to(output.device), output).view_as(output))
