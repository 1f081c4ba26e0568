"""What a framework's trainer has to offer, so that its training can be rerun step by step."""

import abc
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module

from amp_regress._errors import UnsupportedError
from amp_regress._rerun.reachable import Reach
from amp_regress._rerun.spelling import Spelling

# The scale never grows in a run of any real length.
FIXED_SCALER = "torch.amp.GradScaler(init_scale={scale}, growth_interval=10**9)"


class Prepared(BaseException):
    """Ends a trainer's own run where its first step would begin."""


class Adapter(abc.ABC):
    """Changes the trainer and its model freely: its caller saves all of `reach` beforehand."""

    model: Module
    device: torch.device
    """The one that the trainer chose when it was built."""
    is_16_bit: bool
    """Whether the trainer's own settings ask for fp16 or bf16."""
    reach: Reach
    left_out: Sequence[object] = ()
    """The callbacks that do not run, and that may change the training."""

    @abc.abstractmethod
    def prepare(self, is_replay: bool, cleanup: contextlib.ExitStack) -> int | None:
        """Lets the trainer set itself up. Returns how many steps it would take, if it knows."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """The arguments of `step`, one for each micro-batch, epoch after epoch."""

    @abc.abstractmethod
    def replayed(self, steps: list[list[Any]], first_step: int, are_raw: bool) -> list[Any]:
        """The same for recorded steps. Raw batches are as a DataLoader yielded them."""

    @abc.abstractmethod
    def step(self, micro_batch: Any) -> Any:
        """Returns the loss, not divided among the step's micro-batches."""

    @abc.abstractmethod
    def spellings(self, has_narrow_weights: bool) -> dict[str, Spelling]:
        """By the kind of fix."""


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: whoever has built a trainer has loaded its module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def not_from(packages: tuple[str, ...], callbacks: Iterable[object]) -> list[object]:
    ours = (*packages, "amp_regress.")
    return [each for each in callbacks if not type(each).__module__.startswith(ours)]


def needs_one_device(found: str, advice: str) -> UnsupportedError:
    return UnsupportedError(
        f"a trainer can only be rerun on one device, and this one uses {found}: {advice}, "
        "or check its script with `amp_regress check`"
    )
