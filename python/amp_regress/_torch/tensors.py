"""What only PyTorch's private parts tell of a tensor, and how to compute without being seen."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from amp_regress._core import checks

without_modes: Callable[[], contextlib.AbstractContextManager[None]] = torch._C.DisableTorchFunction


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Outside autograd, and with tensors on their real devices: an emulation calls them "cuda"."""
    with without_modes(), torch.no_grad():
        yield


@contextlib.contextmanager
def as_device_code() -> Iterator[None]:
    """For the ops that stand for a kernel's body: no mode, autocast or autograd sees those."""
    private: Any = torch._C
    keys = private.DispatchKey
    # PyTorch's own guard against dispatch modes would switch the op hook off too.
    modes = private.DispatchKeySet(keys.Python).add(keys.PythonTLSSnapshot)
    with plain_tensors(), private._ExcludeDispatchKeyGuard(modes), private._DisableAutocast():
        yield


class unobserved:
    """For our own bookkeeping, which no watch, emulation, autocast or autograd should see.

    It is entered a dozen times in each step, so it is a class and no generator.
    """

    def __enter__(self) -> None:
        self._modes, self._ops = without_modes(), checks.plain_ops()
        self._modes.__enter__()
        self._ops.__enter__()
        self._had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: object) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        self._ops.__exit__()
        self._modes.__exit__(None, None, None)


def is_plain_tensor(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not value.is_meta
    )


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shards together, for which all its ranks have to ask. Any other is itself."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or not hasattr(tensor, "full_tensor"):
        return tensor
    with without_modes():
        shards: Any = tensor.detach() if tensor.requires_grad else tensor
    with unobserved():
        gathered: torch.Tensor = shards.full_tensor()
    return gathered


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """As a plain, dense tensor."""
    return tensor.coalesce().values() if tensor.is_sparse else local_part(tensor)


def with_each_tensor(replace: Callable[[torch.Tensor], torch.Tensor], containers: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, replace, containers)


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(bool(values_of(tensor).isfinite().all()) for tensor in tensors)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place, other than through `.data`."""
    return tensor._version


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def norms_of(
    tensors: list[torch.Tensor], dtype: torch.dtype | None, order: float = 2
) -> torch.Tensor:
    """With one kernel, for tensors of one device and dtype."""
    return torch.stack(torch._foreach_norm(tensors, order, dtype=dtype))


def joined_copy(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """With one kernel, for tensors of one device and dtype."""
    if len(tensors) == 1:
        return tensors[0].flatten().clone()
    return torch._C._nn.flatten_dense_tensors(list(tensors))


def tensors_in(value: object) -> list[torch.Tensor]:
    """At any depth of tuples, lists, mappings and the classes that libraries have registered."""
    return [each for each in _pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """If no tensor changes, it is the same object, which its owner may still fill."""
    leaves, shape = _pytree.tree_flatten(value)
    changed = [change(each) if isinstance(each, torch.Tensor) else each for each in leaves]
    is_same = all(new is old for new, old in zip(changed, leaves, strict=True))
    return value if is_same else _pytree.tree_unflatten(changed, shape)
