"""Runs code that was written for a GPU on the CPU, with that GPU's arithmetic."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from amp_regress import _core
from amp_regress._compiled.regions import as_inductor_computes
from amp_regress._core import Gpu
from amp_regress._core.emulation import OpenEmulation
from amp_regress._emulation import (  # noqa: F401
    attention_backends,
    autocast,
    card,
    cuda_graphs,
    cuda_module,
    flash_attn,
    fused_encoders,
    generator,
    hub_kernels,
    library_optimizers,
    placement,
    serialization,
    streams,
    tensor_types,
    triton_kernels,
    triton_ops,
    unsupported,
)
from amp_regress._emulation.thread import patched_for, patches
from amp_regress._errors import UnemulatedOpWarning
from amp_regress._torch.distributed import nccl_as_gloo


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: list[tuple[Emulation, OpenEmulation, contextlib.ExitStack]] = []


_thread = _Thread()


class Emulation(contextlib.ContextDecorator):
    """What `emulate` returns. It may be entered more than once.

    Examples:
        >>> with amp_regress.emulate("t4") as emulation:
        ...     loss = step(batches[0])
        >>> emulation.gpu.name, emulation.unemulated_ops
        ('Tesla T4', [])
    """

    def __init__(self, gpu: Gpu, rounding_variant: int = 0, is_whole_command: bool = False) -> None:
        self.gpu = gpu
        """The emulated `Gpu`."""
        self.numerics_revision = _core.numerics_revision
        """The revision of the emulator, which files that it makes are marked with."""
        self._rounding_variant, self._is_whole_command = rounding_variant, is_whole_command
        self._open: list[OpenEmulation] = []
        self._unemulated_ops: set[str] = set()

    @property
    def unemulated_ops(self) -> list[str]:
        """The matrix ops so far that ran with the CPU's arithmetic, such as "aten::lstm"."""
        return sorted(self._unemulated_ops.union(*(core.unemulated_ops() for core in self._open)))

    def __enter__(self) -> "Emulation":
        outermost = not _thread.entered
        with contextlib.ExitStack() as stack:
            core = OpenEmulation(self.gpu, self._rounding_variant)
            self._open.append(core)
            stack.callback(self._close, core)
            stack.enter_context(patched_for(self.gpu, self._is_whole_command))
            stack.enter_context(generator.drawing_on_gpu())
            if outermost:
                stack.enter_context(as_inductor_computes())
                stack.enter_context(nccl_as_gloo())
            stack.enter_context(autocast.restoring_switches(outermost))
            stack.enter_context(placement.placing())
            # TorchScript's optimiser would fuse ops into kernels of its own, while it exists.
            if optimized_execution := getattr(torch.jit, "optimized_execution", None):
                stack.enter_context(optimized_execution(False))
            _thread.entered.append((self, core, stack.pop_all()))
        return self

    def __exit__(self, *exception: object) -> None:
        if current_emulation() is not self:
            raise RuntimeError(
                "emulations must end in reverse order, on the thread that began them"
            )
        _, core, stack = _thread.entered.pop()
        stack.close()
        if not _thread.entered and exception[0] is None and (ops := core.unemulated_ops()):
            warnings.warn(
                f"these ops did not run with the arithmetic of {self.gpu.name}: "
                + ", ".join(sorted(ops)),
                UnemulatedOpWarning,
                stacklevel=2,
            )

    def _close(self, core: OpenEmulation) -> None:
        core.close()
        self._unemulated_ops |= core.unemulated_ops()
        self._open.remove(core)


def emulate(gpu: str | Gpu, *, rounding_variant: int = 0) -> Emulation:
    """Runs code that was written for a GPU on the CPU, with that GPU's arithmetic.

    The result is a context manager and a decorator. It acts on the thread that enters it, can be
    nested and reused, and restores PyTorch when it ends. Keep the whole step inside it, because a
    backward pass outside has the CPU's arithmetic. Inside it:

    - `.cuda()` and `device="cuda"` give CPU tensors that say they are on `cuda:0`. There is one
      GPU, or under `torchrun` one for each process, and NCCL runs over gloo.
    - Autocast follows CUDA's op lists, `GradScaler` is on, and PyTorch's TF32 switches apply.
    - `torch.cuda` answers with the card's name and capability. Streams and events have nothing to
      wait for, and memory statistics are 0.
    - A function under `torch.compile` runs op by op, and rounds where Inductor's fused kernels do.
      CUDA graphs are captured and replayed.
    - From compute capability 8.0 on, `import flash_attn` gives a stand-in for version 2.8.3, with
      `flash_attn_func`, its `varlen` and packed forms, `bert_padding` and `layers.rotary`. It has
      no `flash_attn_with_kvcache` or `block_table`, and returns no attention probabilities.
    - A task for a `ThreadPoolExecutor` runs in the emulation that submitted it.

    It differs from a real GPU in these ways:

    - A tensor that was made without a device counts as the GPU's, so `torch.ones(1).is_cuda` is
      true, and its `.cuda()` makes no copy. It obeys `torch.autocast("cpu")` as well as CUDA's.
      Under `amp_regress check`, it is on the host until it is moved.
    - Mixing devices is no error, and the op then runs on the GPU. Tensors on the host compute as
      the CPU does, under the CPU's autocast.
    - A library that remembers `torch.cuda.is_available()` keeps its first answer. Make
      Accelerate's state and Transformers' `TrainingArguments` inside the context.
    - Extensions see CPU tensors, and one that calls CUDA fails with its own error. Kernels from the
      Hugging Face Hub are switched off, so that libraries take their PyTorch path.
    - On all threads, oneDNN is off. Large tensors ask for huge pages, unless the program has set a
      CPU allocator of its own.

    Args:
        gpu: A name from `amp_regress devices`, such as "a100".
        rounding_variant: A number other than 0 gives an equally valid run that rounds and sums in
            another order, as another library version might.

    Examples:
        >>> with amp_regress.emulate("gtx1660"):
        ...     torch.cuda.get_device_name()
        ...     ones = torch.ones(1, 4096, 1, device="cuda", dtype=torch.float16)
        ...     torch.conv1d(ones, ones).item()  # This card sums in fp16, and stalls.
        'NVIDIA GeForce GTX 1660 Ti'
        2048.0
    """
    known = {each.profile: each for each in emulated_gpus()}
    name = (gpu.id if isinstance(gpu, Gpu) else str(gpu)).lower().removeprefix("emu_")
    if name not in known:
        raise ValueError(f"cannot emulate {gpu!r}; the GPUs are {', '.join(map(str, known))}")
    return Emulation(known[name], rounding_variant)


def whole_command(gpu: Gpu) -> Emulation:
    """For each thread of a checked command, where a tensor is on the host until it is moved."""
    return Emulation(gpu, is_whole_command=True)


def emulated_gpus() -> list[Gpu]:
    """Every GPU that can be emulated.

    Examples:
        >>> [gpu.profile for gpu in amp_regress.emulated_gpus() if not gpu.has_tensor_cores]
        ['gtx1660']
    """
    return _core.emulated_gpus()


def current_emulation() -> Emulation | None:
    """This thread's innermost emulation, or None outside any.

    Examples:
        >>> with amp_regress.emulate("h100"):
        ...     amp_regress.current_emulation().gpu.profile
        'h100'
    """
    return _thread.entered[-1][0] if _thread.entered else None


@patches.wrap("concurrent.futures.ThreadPoolExecutor.submit")
def _submit(
    original: Callable[..., Any], pool: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Libraries load weights in pools. A task ends, whereas a thread might emulate for ever."""
    emulation = _thread.entered[-1][0]
    return original(pool, emulation(task), *args, **kwargs)
