"""Hooks on the step of every optimiser, for one thread.

PyTorch's own table of them must not change while another thread's optimiser goes through it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amp_regress._torch.patches import PatchSet

Hook = Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], Any]


class _Thread(threading.local):
    hooks: tuple[tuple[Hook, Hook], ...] = ()


_thread = _Thread()


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for before, _ in _thread.hooks:
        args, kwargs = before(optimizer, args, kwargs) or (args, kwargs)
    return args, kwargs


def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for _, after in _thread.hooks:
        after(optimizer, args, kwargs)


_registered = PatchSet()
_registered.meanwhile(lambda: register_optimizer_step_pre_hook(_before))
_registered.meanwhile(lambda: register_optimizer_step_post_hook(_after))


@contextlib.contextmanager
def in_this_thread(before: Hook, after: Hook) -> Iterator[None]:
    entry = before, after
    _thread.hooks += (entry,)
    try:
        with _registered.applied():
            yield
    finally:
        _thread.hooks = tuple(each for each in _thread.hooks if each is not entry)
