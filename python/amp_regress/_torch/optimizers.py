"""The hooks that PyTorch calls around the step of every optimiser."""

from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def between_global_hooks(optimizer: Optimizer, update: Callable[[], object]) -> None:
    """Has `update` pass for the optimiser's step."""
    for before in list(_global_optimizer_pre_hooks.values()):
        before(optimizer, (optimizer,), {})
    update()
    for after in list(_global_optimizer_post_hooks.values()):
        after(optimizer, (optimizer,), {})
