"""What the emulated card, and a CUDA build of PyTorch, say of themselves."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from amp_regress._emulation.devices import index_of
from amp_regress._emulation.thread import emulated_gpu, patches
from amp_regress._torch.patches import target

_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
# Those of PyTorch 2.10's default wheel. They are only given where PyTorch was built without CUDA.
_CUDA_VERSION, _CUDNN_VERSION, _NCCL_VERSION = "12.8", 91002, (2, 27, 5)
_ARCHITECTURES = ("sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")


class _Card(NamedTuple):
    """Nominal sizes and clocks. A real driver reports a few percent less memory."""

    memory: int
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory_per_multiprocessor: int
    l2_cache: int
    kilohertz: int
    memory_kilohertz: int
    memory_bus_bits: int


_CARDS = {
    "gtx1660": _Card(6 * _GIB, 24, 1024, 64 * _KIB, 1536 * _KIB, 1_770_000, 6_001_000, 192),
    "v100": _Card(32 * _GIB, 80, 2048, 96 * _KIB, 6 * _MIB, 1_530_000, 877_000, 4096),
    "t4": _Card(16 * _GIB, 40, 1024, 64 * _KIB, 4 * _MIB, 1_590_000, 5_001_000, 256),
    "a100": _Card(80 * _GIB, 108, 2048, 164 * _KIB, 40 * _MIB, 1_410_000, 1_593_000, 5120),
    "ada": _Card(24 * _GIB, 128, 1536, 100 * _KIB, 72 * _MIB, 2_520_000, 10_501_000, 384),
    "h100": _Card(80 * _GIB, 132, 2048, 228 * _KIB, 50 * _MIB, 1_980_000, 2_619_000, 5120),
    "b200": _Card(180 * _GIB, 148, 2048, 228 * _KIB, 126 * _MIB, 1_965_000, 3_996_000, 7680),
}


@dataclasses.dataclass(frozen=True)
class _Properties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_multiprocessor: int
    L2_cache_size: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    shared_memory_per_block_optin: int
    uuid: uuid.UUID
    pci_bus_id: int
    gcnArchName: str
    pci_device_id: int = 0
    pci_domain_id: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * _KIB
    warp_size: int = 32
    xcc_count: None = None


def _properties(device: Any = None) -> _Properties:
    index, gpu = index_of(device), emulated_gpu()
    card = _CARDS[str(gpu.profile)]
    reserved_per_block = _KIB if gpu.capability >= (8, 0) else 0
    return _Properties(
        gpu.name,
        *gpu.capability,
        *card,
        shared_memory_per_block_optin=card.shared_memory_per_multiprocessor - reserved_per_block,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"{gpu.id}:{index}"),
        pci_bus_id=index + 1,
        gcnArchName=gpu.name,
    )


def _free_and_total_memory(device: Any = None, /, **named: Any) -> tuple[int, int]:
    total = _properties(next(iter(named.values()), device)).total_memory
    return total, total


def _memory_statistics(*_: Any, **__: Any) -> dict[str, int]:
    """The caching allocator's keys. No account is kept, so all are 0."""
    pooled = ["allocation", "segment", "active", "inactive_split"]
    pooled += [f"{kind}_bytes" for kind in ("allocated", "reserved", "requested", *pooled[2:])]
    pools = ("all", "small_pool", "large_pool")
    counters = [f"{each}.{pool}" for each in pooled for pool in pools]
    counters += ["oversize_allocations", "oversize_segments"]
    metrics = ("current", "peak", "allocated", "freed")
    keys = [f"{counter}.{metric}" for counter in counters for metric in metrics]
    keys += ["num_alloc_retries", "num_ooms", "num_device_alloc", "num_device_free"]
    return dict.fromkeys(sorted([*keys, "num_sync_all_streams", "max_split_size"]), 0)


def _set_flags_without_cudnn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It would ask for the benchmark limit, which only a build with cuDNN has."""
    with target("torch.backends.cudnn.is_available").wrapped(lambda _: False):
        return original(*args, **kwargs)


patches.replace(
    "torch.accelerator", get_memory_info=_free_and_total_memory, memory_stats=_memory_statistics
)
patches.replace(
    "torch.cuda",
    get_arch_list=lambda: list(_ARCHITECTURES),
    get_device_properties=_properties,
    mem_get_info=_free_and_total_memory,
    memory_stats=_memory_statistics,
)
patches.replace("torch.backends.cuda", is_built=lambda: True)
if not torch.backends.cudnn.is_available():  # type: ignore[no-untyped-call]
    patches.replace("torch.backends.cudnn", is_available=lambda: True)
    patches.wrap("torch.backends.cudnn.set_flags")(_set_flags_without_cudnn)
if torch.version.cuda is None:
    patches.substitute("torch.version.cuda", lambda _: _CUDA_VERSION)
    patches.replace("torch.backends.cudnn", version=lambda: _CUDNN_VERSION)
    patches.replace("torch.cuda.nccl", version=lambda: _NCCL_VERSION)
