"""A user's model and step function, made so that they can be run again and again."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from amp_regress._core import Gpu
from amp_regress._emulation.placement import count_as_gpus
from amp_regress._errors import UnsupportedError
from amp_regress._observe.events import Listener, Update
from amp_regress._observe.model import ModelView, innermost
from amp_regress._observe.observer import Observer
from amp_regress._observe.steps import FunctionSteps
from amp_regress._observe.training_setup import NARROW_NAMES, SetupListener, TrainingSetup, noting
from amp_regress._observe.watch import require_loss_scale
from amp_regress._patches.step_state import variables_of
from amp_regress._rerun.accelerate_state import accelerate_state
from amp_regress._rerun.batches import Batches
from amp_regress._rerun.pause import rerunning
from amp_regress._rerun.reachable import Reach, Walk
from amp_regress._rerun.resume_point import ResumePoint
from amp_regress._rerun.saved_memory import sparing_frozen_weights
from amp_regress._rerun.settings import (
    Settings,
    choose_gpu,
    computing_on,
    is_real,
    remedies_for,
    settings_of,
)
from amp_regress._rerun.snapshot import Snapshot
from amp_regress._rerun.spelling import Spelling
from amp_regress._torch.tensors import all_finite, unobserved

Step = Callable[..., Any]

# A dynamic scaler takes 16 steps to back off from 65,536 to 1.
DEFAULT_STEPS = 20
MOST_CALLS_PER_STEP = 256
# A real GPU has kernels that add in no fixed order.
_REAL_GPU_REPEATS_WITHIN = 0.01


class Loop:
    """A context. When it ends, the user's objects are as they were when it began."""

    def __init__(
        self,
        model: Module,
        step: Step,
        batches: Iterable[Any] | None,
        *,
        resume_point: ResumePoint | None,
        steps: int | None,
        gpu: str | Gpu | None,
        loss_scale: float,
        reach: Reach | None = None,
        planned_steps: int | None = None,
    ) -> None:
        """`planned_steps` are all that a trainer would take, after which its schedule has ended."""
        require_loss_scale(loss_scale)
        self.model, self.step, self.fixed_scale = model, step, loss_scale
        self.view = ModelView(model)
        self.resume_point = resume_point
        if resume_point is not None:
            batches = list(resume_point.batches)
        self.gpu = choose_gpu(model, gpu, self.resume_point)
        self.batches = Batches(step, batches, is_real(self.gpu))
        if steps is not None and not (isinstance(steps, int) and steps > 0):
            raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")
        self._asked_steps, self._source = steps, batches
        self.setup = TrainingSetup()
        self.spellings: dict[str, Spelling] = {}
        """By the kind of fix, for a loop whose precision is a framework's setting."""
        self.own_notes: list[str] = []
        self._reach, self._scheduled_steps = reach, [planned_steps] if planned_steps else []
        self._first_loss: float | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Loop":
        with contextlib.ExitStack() as stack:
            # First, since it switches on the scalers that were made without a GPU.
            stack.enter_context(computing_on(self.gpu))
            count_as_gpus(self.model)
            if self.resume_point is None:  # A recording brings other weights, frozen ones too.
                stack.enter_context(sparing_frozen_weights())
            self.snapshot = self.new_snapshot()
            stack.callback(self.snapshot.restore)
            # This schedule raises when it is stepped past its end.
            cycles = self.snapshot.all_of(OneCycleLR)
            self._scheduled_steps += [each.total_steps - each.last_epoch for each in cycles]
            stack.enter_context(torch.enable_grad())
            # A GPU's backward pass would replay checkpoints on a thread that our hooks ignore.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(rerunning())
            stack.enter_context(Observer([_Adopter(self.snapshot)], FunctionSteps()))
            self._find_setup()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def first_step(self) -> int:
        return self.resume_point.first_step if self.resume_point else 0

    @property
    def steps(self) -> int:
        least = self.resume_point.steps if self.resume_point else 1
        listed = len(self._source) if isinstance(self._source, list) else 0
        usual = max(least - 1 + DEFAULT_STEPS, listed // self.setup.calls_per_step)
        return max(least, self._asked_steps or min([usual, *self._scheduled_steps]))

    @property
    def most_steps(self) -> int | None:
        """For the trial of a fix. None if the user has asked for `steps`."""
        most = min([2 * self.steps, *self._scheduled_steps])
        return None if self._asked_steps else max(self.steps, most)

    @property
    def as_written(self) -> Settings:
        return settings_of(self.setup, self.gpu, self.fixed_scale)

    def in_precision(self, precision: str | None) -> Settings:
        written = self.as_written
        if precision is None or precision == written.precision:
            return written
        # Nobody moves a loop to fp16 without giving it a scaler.
        scaler = "dynamic" if (precision, written.scaler) == ("fp16", "off") else written.scaler
        return dataclasses.replace(written, precision=precision, scaler=scaler)

    @property
    def parameters(self) -> list[torch.Tensor]:
        """All that are trained, also those outside the model."""
        return self.view.all_parameters(self.setup.optimizers)

    @property
    def has_narrow_weights(self) -> bool:
        return any(each.dtype in NARROW_NAMES for each in self.model.parameters())

    @property
    def remedies(self) -> list[str]:
        return remedies_for(self.setup, self.has_narrow_weights)

    @property
    def notes(self) -> list[str]:
        """How these runs differ from the user's own, or from the recorded one."""
        if not self.resume_point:
            return self.own_notes
        notes = [*self.own_notes, *dict.fromkeys(self.resume_point.notes)]
        calls, recorded = (
            self.setup.calls_per_step,
            len(self.resume_point.batches) / self.resume_point.steps,
        )
        if self.setup.updated and calls < recorded:
            notes.append(
                f"The recorded run had {recorded:g} micro-batches to an update, and step has "
                f"{calls}, so the updates and the steps' numbers differ."
            )
        return notes

    def variables(self) -> dict[str, object]:
        """Those that the lines of a fix may name."""
        return variables_of(self.step) | {"model": self.model}

    def new_snapshot(self) -> Snapshot:
        """Of the state as it is now."""
        roots = [self.model, self.batches.loader, *self.setup.optimizers, *self.setup.scalers]
        return Snapshot(self.step, [*roots, *accelerate_state()], is_real(self.gpu), self._reach)

    def reached(self) -> list[Any]:
        """The objects that the step can change now. It may have replaced some of the snapshot's."""
        reach = self._reach or Reach()
        with unobserved():
            return list(Walk(self.step, reach).new_objects([*reach.roots, self.step]))

    def rewind(self) -> None:
        self.snapshot.restore()
        if self.resume_point:
            # Some optimisers step only now and then, as a generator's does beside its critic's.
            optimizers = list(dict.fromkeys([*self.setup.optimizers, *self._optimizers_at_hand()]))
            self.resume_point.restore(self.model, optimizers, self.setup.scalers)

    def calls(self) -> Generator[tuple[Any, ...], None, None]:
        """Close it, which ends a DataLoader's workers."""
        with contextlib.closing(iter(self.batches)) as batches:
            for number, (index, arguments) in enumerate(batches):
                if self.resume_point and number == index:
                    self.resume_point.before_call(index)
                yield arguments

    def require_repeat(self, first_loss: float | None) -> None:
        """Without this, a fix could be verified on other data than the failure was seen on."""
        before = self._first_loss
        if before is None or first_loss is None or self.resume_point:
            return
        bound = _REAL_GPU_REPEATS_WITHIN if is_real(self.gpu) else 0
        if math.isclose(before, first_loss, rel_tol=bound) or str(before) == str(first_loss):
            return
        raise ValueError(
            f"the step function does not repeat: from the same state, its first loss was "
            f"{before} and then {first_loss}. If it takes its data from an iterator or a file, "
            "let it take a batch instead, and pass `batches`."
        )

    def _optimizers_at_hand(self) -> list[Optimizer]:
        return [
            optimizer
            for optimizer in self.snapshot.all_of(Optimizer)
            if innermost(optimizer) is optimizer and self.view.is_trained_by(optimizer)
        ]

    def _find_setup(self) -> None:
        setup, at_hand = self.setup, self._optimizers_at_hand()
        with contextlib.closing(self.calls()) as calls:
            with noting(setup, self.view):
                has_failed = self._take_one_step(calls, MOST_CALLS_PER_STEP if at_hand else 1)
            if setup.updated and not has_failed:
                # The first may have been a short one, as with `if index % 4 == 0`.
                setup.calls_per_step = max(setup.calls_per_step, self._calls_to_update(calls))
        if not setup.called_model:
            raise ValueError(
                "the step function never calls the model or any of its modules; "
                "pass the model that it trains"
            )
        if not (has_failed or setup.called_backward or setup.updated):
            raise ValueError(
                "the step function calls neither backward() nor an optimiser, "
                "so it does not train; to check inference, use amp_regress.watch"
            )
        setup.optimizers = setup.optimizers or ([] if setup.updates_by_hand else at_hand)
        scalers = [each for each in self.snapshot.all_of(GradScaler) if each.is_enabled()]
        if has_failed and not setup.called_backward and len(scalers) == 1:
            setup.scalers = setup.stepping_scalers = scalers

    def _take_one_step(self, calls: Iterator[tuple[Any, ...]], most_calls: int) -> bool:
        """Returns whether it raised. That may be the failure, which a later run then reports."""
        for count, arguments in zip(range(1, most_calls + 1), calls, strict=False):
            try:
                result = self.step(*arguments)
            except Exception as error:
                if isinstance(error, UnsupportedError) or not self.setup.called_model:
                    raise
                self.setup.calls_per_step = count
                return True
            loss = loss_in(result)
            self._first_loss = loss if count == 1 else self._first_loss
            if self.setup.updated:
                self.setup.calls_per_step = count
                break
        return False

    def _calls_to_update(self, calls: Iterator[tuple[Any, ...]]) -> int:
        """0 if the step fails on the way: a loop may leave out the update for that reason."""
        later = TrainingSetup()
        observer = Observer([SetupListener(later, self.view)], FunctionSteps(), self.view)
        with observer, contextlib.suppress(Exception):
            for count, arguments in enumerate(itertools.islice(calls, MOST_CALLS_PER_STEP), 1):
                loss = loss_in(self.step(*arguments))
                if later.updated:
                    return count
                with unobserved():
                    gradients = [each.grad for each in self.parameters if each.grad is not None]
                    are_usable = bool(self.setup.stepping_scalers) or all_finite(gradients)
                if not (gradients and are_usable and math.isfinite(loss or 0)):
                    break
        return 0


class _Adopter(Listener):
    """Saves what the snapshot could not reach, just ahead of its first use."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        self._snapshot.add(scaler)

    def on_update(self, update: Update) -> None:
        self._snapshot.add(update.optimizer)

    def on_schedule(self, scheduler: LRScheduler) -> None:
        self._snapshot.add(scheduler)


def loss_in(result: Any) -> float | None:
    """None if `result` does not show it."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif isinstance(result, (tuple, list)) and result:
        result = result[0]
    if result is None:
        return None
    if isinstance(result, torch.Tensor):
        with unobserved():
            is_output = result.dim() > 1 and result.numel() > 1  # As in `return logits, loss`.
            return None if is_output else result.double().mean().item()
    if not hasattr(result, "__float__"):
        raise TypeError(
            f"the step function must return its loss as a tensor or a number, "
            f"not {type(result).__name__}"
        )
    return float(result)
