"""Sends each launch of a Triton kernel to `_kernels`, and stands in for Triton's driver."""

import contextlib
import functools
import importlib.util
import types
from collections.abc import Callable
from typing import Any

import torch

from amp_regress._compiled.regions import one_kernel
from amp_regress._core.placement import Place, call_placed
from amp_regress._emulation import cuda_graphs
from amp_regress._emulation.thread import emulated_gpu, is_emulating, patches
from amp_regress._errors import UnsupportedError
from amp_regress._kernels import front_end, launch

# Its driver can only be substituted once it is loaded, and the program may import it later.
if importlib.util.find_spec("triton"):
    with contextlib.suppress(ImportError):
        importlib.import_module("triton")


def run(call: front_end.Call, grid: Any) -> None:
    arguments = (call, launch.grid_of(call, grid), emulated_gpu().capability)
    start = functools.partial(call_placed, launch.launch, arguments, {}, Place.gpu)
    tensors = [x for _, value in call.parameters if (x := launch.tensor_of(value)) is not None]
    with one_kernel(tensors):
        cuda_graphs.note_kernel(start, tensors)
        start()


class _Compiled:
    """What a launch returns. No machine code is made, so it claims the least of all resources."""

    n_regs, n_spills = 1, 0

    def __init__(self, function: Any, call: front_end.Call, options: dict[str, Any]) -> None:
        self.name = call.name
        self.metadata = types.SimpleNamespace(**vars(call.options), name=call.name, shared=1)
        self._function = function
        self._options = {name: x for name, x in options.items() if name not in call.arguments}

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, stream=None: self._function[grid](*args, **self._options)


@patches.wrap("triton.runtime.jit.JITFunction.run")
def _run(_: Any, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Compiled:
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    call = front_end.bind(function, emulated_gpu().capability, args, kwargs)
    if not warmup:
        run(call, grid)
    return _Compiled(function, call, kwargs)


@patches.wrap("triton.runtime.interpreter.InterpretedFunction.run")
def _refuse_interpreter(_: Any, function: Any, /, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        f"{front_end.name_of(function)} would run in Triton's interpreter, which does not round as "
        "a GPU does. Unset TRITON_INTERPRET: emulate() runs kernels without it."
    )


@patches.wrap("triton.runtime.autotuner.Autotuner.run")
def _run_tuned(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The choices for an emulated card stay apart from a real one's, in memory and on disk."""
    real = tuner.cache, tuner.cache_results
    choices = vars(tuner).setdefault("_emulated_choices", {})
    tuner.cache, tuner.cache_results = choices.setdefault(emulated_gpu().id, {}), False
    try:
        return original(tuner, *args, **kwargs)
    finally:
        tuner.cache, tuner.cache_results = real


@patches.wrap("triton.runtime.autotuner.Autotuner.prune_configs")
def _first_that_compiles(original: Callable[..., Any], tuner: Any, kwargs: Any) -> list[Any]:
    from triton.compiler.errors import CompileTimeAssertionFailure

    configs = list(original(tuner, kwargs))
    for config in configs[:-1]:
        settings = {"grid": None, **kwargs, **config.all_kwargs()}
        if config.pre_hook is not None:
            config.pre_hook(tuner.nargs | settings)
        with contextlib.suppress(CompileTimeAssertionFailure):
            tuner.fn.run(*tuner.nargs.values(), **settings | {"warmup": True})
            return [config]
    return configs[-1:]


patches.replace("triton.runtime.autotuner.Autotuner", _bench=lambda *_, **__: [0.0] * 3)


class _Driver:
    """Libraries choose their block sizes by what it says."""

    utils = property(lambda self: self)

    def get_current_target(self) -> Any:
        return front_end.target_for(emulated_gpu().capability)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return emulated_gpu().capability

    def get_current_device(self) -> int:
        return torch.cuda.current_device()

    def set_current_device(self, device: Any) -> None:
        torch.cuda.set_device(device)

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: Any) -> dict[str, int]:
        card: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": card.warp_size,
        }

    def get_benchmarker(self) -> Any:
        return importlib.import_module("triton.testing").do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, cache: None) -> None:
        pass


def _on_emulating_threads(driver: _Driver, real: Any) -> property:
    return property(lambda config: driver if is_emulating() else real.fget(config))


for _name in ("active", "default"):
    patches.substitute(
        f"triton.runtime.driver.DriverConfig.{_name}",
        functools.partial(_on_emulating_threads, _Driver()),
    )
