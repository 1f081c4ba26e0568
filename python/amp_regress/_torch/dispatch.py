"""What a dispatch mode needs of PyTorch's private parts: schemas, autograd's nodes, aliases."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload as Op
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DispatchMode", "Op"]

_PRIVATE: Any = torch._C
_KEYS = _PRIVATE.DispatchKey
_HOOK_KEY = _PRIVATE._parse_dispatch_key("Fake")


class DispatchMode(TorchDispatchMode):
    """Its handler also gets higher-order operators, which are no `Op`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_observed() -> bool:
    """Whether an op would reach the hook now. It does not inside `unobserved`."""
    return not _PRIVATE._dispatch_tls_is_dispatch_key_excluded(_HOOK_KEY)


def name_of(op: Op) -> str:
    """Such as "add_" for ATen's, and "bitsandbytes::gemm_4bit" for any other."""
    return op._schema.name.removeprefix("aten::")


def is_composite(op: Op) -> bool:
    """Such an op reaches a mode whole only in inference mode."""
    return bool(
        _PRIVATE._dispatch_has_kernel(op._name)
        and op.has_kernel_for_dispatch_key(_KEYS.CompositeImplicitAutograd)
        and not op.has_kernel_for_dispatch_key(_KEYS.CPU)
    )


def run_composite(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def written_arguments(op: Op) -> list[tuple[int, str]]:
    """The position and the name of each."""
    arguments = enumerate(op._schema.arguments)
    return [(i, x.name) for i, x in arguments if x.alias_info is not None and x.alias_info.is_write]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those of an op's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int | float):
                yield from tensors_in(item)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether its values are plainly those of its storage."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and _PRIVATE._has_storage(tensor)
    )


def over(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    """A tensor with this offset, size and stride, whose changes autograd does not count."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def is_held_by_python(reference: "weakref.ref[torch.Tensor]") -> bool:
    """Whether a variable or a container has the tensor, and not just autograd, for its backward."""
    tensor: Any = reference()
    if tensor is None:
        return False
    # The variable above and the call below each hold it, and so do all of C++'s owners together.
    return sys.getrefcount(tensor) > 2 + int(tensor._use_count() > 1)


def next_node() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return int(_PRIVATE._autograd._get_sequence_nr())


def running_node() -> int | None:
    """The sequence number of the node whose backward is running."""
    node = _PRIVATE._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
