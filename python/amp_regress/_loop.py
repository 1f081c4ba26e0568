"""A user's model and step function, made so that they can be run again and again."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from amp_regress._batches import Batches
from amp_regress._core import Gpu
from amp_regress._errors import UnsupportedError
from amp_regress._habits import Habits, noting, unwrapped
from amp_regress._hooks import intercepted, parameters_of, unobserved
from amp_regress._recorder import paused
from amp_regress._recorder_trace import all_finite
from amp_regress._recording import start_of
from amp_regress._scaling import AddedScaler
from amp_regress._settings import (
    FP32_WEIGHTS,
    NARROW_NAMES,
    UNSCALE_FIRST,
    Settings,
    choose_gpu,
    computing_on,
    is_real,
)
from amp_regress._snapshot import Snapshot
from amp_regress._start import Start
from amp_regress._watch import require_loss_scale, require_model

Step = Callable[..., Any]
FilePath = str | os.PathLike[str]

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
        recording: FilePath | None,
        steps: int | None,
        gpu: str | Gpu | None,
        loss_scale: float,
    ) -> None:
        require_model(model)
        require_loss_scale(loss_scale)
        self.model, self.step, self.fixed_scale = model, step, loss_scale
        self.start: Start | None = None
        if recording is not None:
            if batches is not None:
                raise TypeError("a recording brings its own batches, so leave `batches` out")
            self.start = start_of(recording, model)
            batches = list(self.start.batches)
        self.gpu = choose_gpu(model, gpu, self.start)
        self.batches = Batches(step, batches, is_real(self.gpu))
        if steps is not None and not (isinstance(steps, int) and steps > 0):
            raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")
        self._asked_steps, self._source = steps, batches
        self.habits = Habits()
        self._first_loss: float | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Loop":
        loader = self._source if isinstance(self._source, DataLoader) else None
        with contextlib.ExitStack() as stack:
            # First, since it switches on the scalers that were made without a GPU.
            stack.enter_context(computing_on(self.gpu))
            self.snapshot = Snapshot(self.step, [self.model, loader], is_real(self.gpu))
            stack.callback(self.snapshot.restore)
            # This schedule raises when it is stepped past its end.
            cycles = self.snapshot.all_of(OneCycleLR)
            self._scheduled_steps = [each.total_steps - each.last_epoch for each in cycles]
            stack.enter_context(torch.enable_grad())
            # A GPU's backward pass would replay checkpoints on a thread that our hooks ignore.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(paused())
            stack.enter_context(self._adopting())
            self._learn_habits()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def steps(self) -> int:
        least = self.start.steps if self.start else 1
        listed = len(self._source) if isinstance(self._source, list) else 0
        usual = max(least - 1 + DEFAULT_STEPS, listed // self.habits.calls_per_step)
        return max(least, self._asked_steps or min([usual, *self._scheduled_steps]))

    @property
    def as_written(self) -> Settings:
        habits = self.habits
        wide = "tf32" if habits.allows_tf32 and self.gpu.has_tf32 else "fp32"
        precision = NARROW_NAMES[habits.narrow_dtype] if habits.narrow_dtype else wide
        if habits.scalers:
            return Settings(self.gpu, precision, "double" if habits.scales_twice else "dynamic")
        if self.fixed_scale != 1:
            return Settings(self.gpu, precision, "static", self.fixed_scale)
        return Settings(self.gpu, precision, "off")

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
        trained = (each for one in self.habits.optimizers for each in parameters_of(one))
        return list({id(each): each for each in (*self.model.parameters(), *trained)}.values())

    @property
    def has_narrow_weights(self) -> bool:
        return any(each.dtype in NARROW_NAMES for each in self.model.parameters())

    @property
    def remedies(self) -> list[str]:
        applies = {
            UNSCALE_FIRST: self.habits.changes_scaled_gradients,
            FP32_WEIGHTS: self.has_narrow_weights and self.habits.autocast_dtype is not None,
        }
        return [name for name in applies if applies[name]]

    @property
    def notes(self) -> list[str]:
        """How a replay differs from the recorded run."""
        if not self.start:
            return []
        notes = list(dict.fromkeys(self.start.notes))
        calls, recorded = self.habits.calls_per_step, len(self.start.batches) / self.start.steps
        if self.habits.updated and calls < recorded:
            notes.append(
                f"The recorded run had {recorded:g} micro-batches to an update, and step has "
                f"{calls}, so the updates and the steps' numbers differ."
            )
        return notes

    def rewind(self) -> None:
        self.snapshot.restore()
        if self.start:
            self.start.restore(self.model, self.habits.optimizers, self.habits.scalers)

    def calls(self) -> Iterator[tuple[Any, ...]]:
        for number, (index, arguments) in enumerate(self.batches):
            if self.start and number == index:
                self.start.before_call(index)
            yield arguments

    def require_repeat(self, first_loss: float | None) -> None:
        """Without this, a fix could be verified on other data than the failure was seen on."""
        before = self._first_loss
        if before is None or first_loss is None or self.start:
            return
        bound = _REAL_GPU_REPEATS_WITHIN if is_real(self.gpu) else 0
        if math.isclose(before, first_loss, rel_tol=bound) or str(before) == str(first_loss):
            return
        raise ValueError(
            f"step does not repeat: from the same state, its first loss was {before} and then "
            f"{first_loss}. If it takes its data from an iterator or a file, let it take a batch "
            "instead, and pass `batches`."
        )

    @contextlib.contextmanager
    def _adopting(self) -> Iterator[None]:
        """Saves what the snapshot could not reach, just ahead of its first use."""

        def adopt(original: Callable[..., Any], owner: object, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(owner, AddedScaler):
                self.snapshot.add(owner)
            return original(owner, *args, **kwargs)

        with (
            intercepted(GradScaler, "scale", adopt),
            intercepted(LRScheduler, "step", adopt),
            register_optimizer_step_pre_hook(lambda optimizer, *_: self.snapshot.add(optimizer)),
        ):
            yield

    def _learn_habits(self) -> None:
        habits = self.habits
        own = set(map(id, self.model.parameters()))
        at_hand = [
            optimizer
            for optimizer in self.snapshot.all_of(Optimizer)
            if unwrapped(optimizer) is optimizer and own & set(map(id, parameters_of(optimizer)))
        ]
        calls = self.calls()
        with noting(habits, self.model):
            has_failed = self._take_one_step(calls, MOST_CALLS_PER_STEP if at_hand else 1)
        if habits.updated and not has_failed:
            # The first may have been a short one, as with `if index % 4 == 0`.
            habits.calls_per_step = max(habits.calls_per_step, self._calls_to_update(calls))
        if not habits.called_model:
            raise ValueError("step never calls the model or any of its modules")
        if not (has_failed or habits.called_backward or habits.updated):
            raise ValueError("step calls neither backward() nor an optimiser, so it does not train")
        habits.optimizers = habits.optimizers or at_hand
        scalers = [each for each in self.snapshot.all_of(GradScaler) if each.is_enabled()]
        if has_failed and not habits.called_backward and len(scalers) == 1:
            habits.scalers = habits.stepping_scalers = scalers

    def _take_one_step(self, calls: Iterator[tuple[Any, ...]], most_calls: int) -> bool:
        """Returns whether it raised. That may be the failure, which a later run then reports."""
        for count, arguments in zip(range(1, most_calls + 1), calls, strict=False):
            try:
                result = self.step(*arguments)
            except Exception as error:
                if isinstance(error, UnsupportedError) or not self.habits.called_model:
                    raise
                self.habits.calls_per_step = count
                return True
            loss = loss_in(result)
            self._first_loss = loss if count == 1 else self._first_loss
            if self.habits.updated:
                self.habits.calls_per_step = count
                break
        return False

    def _calls_to_update(self, calls: Iterator[tuple[Any, ...]]) -> int:
        """0 if the step fails on the way: a loop may leave out the update for that reason."""
        later = Habits()
        with noting(later, self.model), contextlib.suppress(Exception):
            for count, arguments in enumerate(itertools.islice(calls, MOST_CALLS_PER_STEP), 1):
                loss = loss_in(self.step(*arguments))
                if later.updated:
                    return count
                with unobserved():
                    gradients = [each.grad for each in self.parameters if each.grad is not None]
                    are_usable = bool(self.habits.stepping_scalers) or all_finite(gradients)
                if not (gradients and are_usable and math.isfinite(loss or 0)):
                    break
        return 0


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
            f"step must return its loss as a tensor or a number, not {type(result).__name__}"
        )
    return float(result)
