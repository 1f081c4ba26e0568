"""What happens in a training loop, in the order that it happens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp_regress._torch.scalers import found_overflow, skips_by_itself


@dataclass(frozen=True)
class Call:
    """The arguments of a module's forward pass."""

    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Update:
    """One optimiser's part in a step, taken or skipped."""

    optimizer: Optimizer
    scaler: GradScaler | None
    """The enabled scaler that steps it."""
    withheld: bool
    """The scaler found an overflow, and did not call the optimiser."""

    @property
    def skipped(self) -> bool:
        """On a GPU, this waits for the scaler's check."""
        return self.withheld or (
            self.scaler is not None
            and skips_by_itself(self.optimizer)
            and found_overflow(self.scaler, self.optimizer)
        )


class UnobservedScaler(GradScaler):
    """A scaler of our own, whose calls are no events."""


class Listener:
    """Overrides the events that it needs. PyTorch is only patched for those."""

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """It has been built."""

    def on_batch(self, batch: Any) -> None:
        """A DataLoader has yielded it, and it is the loop's next: Accelerate holds each back."""

    def on_autocast(self, region: torch.autocast) -> None:
        """It is about to be entered."""

    def on_forward(self, call: Call) -> None:
        """An outermost forward pass begins."""

    def on_module(self, name: str) -> None:
        """The forward pass of one of the model's modules begins."""

    def after_module(self, name: str, call: Call, output: Any) -> None:
        """It has ended. The output is None if it raised."""

    def on_other_module(self, path: str) -> None:
        """As `on_module`, in a model beside the view's. `OtherModels` gives the path."""

    def after_other_module(self) -> None:
        """It has ended."""

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        """An enabled scaler is about to scale a loss, which may carry another's scale already."""

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        """The backward pass is about to start from these, which carry any loss scale."""

    def after_backward(self) -> None:
        """The gradients are as the backward pass left them."""

    def on_scaler_step(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        """`scaler.step(optimizer)` begins. The scaler may be disabled."""

    def on_update(self, update: Update) -> None:
        """The gradients are complete, also with a closure, and no weight has changed yet."""

    def after_update(self, update: Update) -> None:
        """The weights have changed, unless the update was skipped."""

    def on_schedule(self, scheduler: LRScheduler) -> None:
        """A learning-rate scheduler is about to step."""

    def on_step_end(self) -> None:
        """The step's optimisers and scalers have all had their turn."""

    # A rerun changes what the loop does through the rest. The last listener acts first.

    def replace_batch(self, batch: Any) -> Any:
        return batch

    def replace_forward(self, call: Call) -> Call:
        """For an outermost forward pass."""
        return call

    def around_autocast(self, enter: Callable[[], Any], region: torch.autocast) -> Any:
        return enter()

    def around_scale(self, scale: Callable[[], Any], loss: Any, is_scaled: bool) -> Any:
        """For an enabled scaler."""
        return scale()

    def around_backward(self, backward: Callable[[Any], None], losses: Any) -> None:
        backward(losses)

    def around_schedule(self, step: Callable[[], None]) -> None:
        step()
