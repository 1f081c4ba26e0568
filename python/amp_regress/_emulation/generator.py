"""The emulated GPU's random generator, and the functions of torch.cuda that reach it.

As on a real machine there is one for the process, and `torch.manual_seed` seeds it whether or not
an emulation has begun. The calls that run on the GPU draw from it.
"""

import contextlib
import copyreg
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp_regress._core.emulation import make_generator, set_default_generator
from amp_regress._emulation.devices import gpu_count, names_gpu
from amp_regress._emulation.thread import patches
from amp_regress._torch.patches import target

gpu_generator = make_generator(0).manual_seed(torch.initial_seed())
_Generator = type(gpu_generator)


class _Thread(threading.local):
    generator: torch.Generator | None = None
    resident_threads = 0


_thread = _Thread()


def has_own_generator() -> bool:
    """Whether this thread emulates a GPU that does not draw from the CPU's generator."""
    return _thread.generator is not None


def draw_from(generator: torch.Generator | None, resident_threads: int = 0) -> None:
    """Lasts until the innermost emulation ends. With None, all draws are the CPU's.

    Large tensors get other numbers on a card that runs another number of threads at once. With 0,
    it is as many as on the emulated one.
    """
    _thread.generator, _thread.resident_threads = generator, resident_threads
    set_default_generator(generator, resident_threads)


@contextlib.contextmanager
def drawing_on_gpu() -> Iterator[None]:
    outer = _thread.generator, _thread.resident_threads
    draw_from(gpu_generator)
    try:
        yield
    finally:
        draw_from(*outer)


def _current() -> torch.Generator:
    return _thread.generator or torch.default_generator


def _manual_seed(seed: int) -> None:
    gpu_generator.manual_seed(int(seed))
    _current().manual_seed(int(seed))


def _seed() -> None:
    gpu_generator.seed()


def _set_state(new_state: torch.Tensor, device: object = None) -> None:
    if has_own_generator() and len(new_state) == len(torch.get_rng_state()):
        # Numerics revision 1 wrote the CPU's state into checkpoints in place of the GPU's.
        torch.set_rng_state(new_state)
        seed_from_cpu(gpu_generator)
    else:
        _current().set_state(new_state)


def seed_from_cpu(generator: torch.Generator) -> None:
    """The same state of the CPU's generator gives the same seed, and does not move."""
    spare = torch.default_generator.clone_state()
    generator.manual_seed(int(torch.randint(2**62, (), generator=spare, device="cpu")))


patches.replace(
    "torch.cuda",
    get_rng_state=lambda device=None: _current().get_state(),
    set_rng_state=_set_state,
    initial_seed=lambda: _current().initial_seed(),
    manual_seed=_manual_seed,
    manual_seed_all=_manual_seed,
    seed=_seed,
    seed_all=_seed,
)
patches.substitute(
    "torch.cuda.default_generators", lambda real: real or (gpu_generator,) * gpu_count()
)


@patches.wrap("torch.Generator")
def _make_generator(original: Callable[..., Any], device: Any = "cpu") -> Any:
    if not names_gpu(device):
        return original(device)
    if not has_own_generator():
        return original("cpu")
    index = device if isinstance(device, int) else torch.device(device).index
    return make_generator(-1 if index is None else index)


def _reduce(generator: torch.Generator) -> Any:
    make, arguments, state = generator.__reduce__()[:3]
    is_emulated = has_own_generator() and generator.device.type == "cuda"
    return _remake if is_emulated else make, arguments, state


def _remake(device: torch.device) -> torch.Generator:
    return torch.Generator(device)


@contextlib.contextmanager
def _copyable() -> Iterator[None]:
    """`copy` and `pickle` would ask PyTorch's own class for a CUDA generator."""
    copyreg.dispatch_table[_Generator] = _reduce
    try:
        yield
    finally:
        del copyreg.dispatch_table[_Generator]


patches.meanwhile(_copyable)


class _StartedCuda:
    """Activation checkpointing saves the GPU's random state only once CUDA has started."""

    _initialized = True

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


@patches.wrap("torch.utils.checkpoint._get_device_module")
def _device_module(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    return _StartedCuda() if module is torch.cuda and has_own_generator() else module


def _also_seed(original: Callable[[int], None], seed: int) -> None:
    gpu_generator.manual_seed(int(seed))
    original(seed)


_for_good = contextlib.ExitStack()
for _name in ("manual_seed", "manual_seed_all"):
    _for_good.enter_context(target(f"torch.cuda.{_name}").wrapped(_also_seed, all_threads=True))
