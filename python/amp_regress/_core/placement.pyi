import enum
from collections.abc import Callable
from typing import Any

import torch

class Place(enum.Enum):
    pinned = 0
    host = 1
    unnamed = 2
    with_parameter = 3
    gpu = 4

class Placement:
    unnamed_is_host: bool
    is_in_cuda_autocast: bool

def this_thread() -> Placement: ...
def call_placed(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    named: Place | None,
    /,
) -> Any: ...
def place_of(values: torch.Tensor | torch.UntypedStorage, /) -> Place: ...
def set_place(values: torch.Tensor | torch.UntypedStorage, place: Place, /) -> None: ...
def is_on_gpu(tensor: torch.Tensor, /) -> bool: ...
def draws_on_gpu(tensor: torch.Tensor, /) -> bool: ...
def has_computed_on_gpu() -> bool: ...
