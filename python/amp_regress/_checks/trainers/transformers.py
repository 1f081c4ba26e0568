"""Transformers' `Trainer`, and its subclasses such as TRL's.

`train()` sets everything up. Its loop cannot be paused, so the few lines between `training_step`
and the next batch are repeated here.
"""

# ruff: noqa: SLF001

import contextlib
import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator, Sized
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from amp_regress._checks.trainers.adapter import (
    FIXED_SCALER,
    Adapter,
    Prepared,
    needs_one_device,
    not_from,
)
from amp_regress._rerun.reachable import Reach
from amp_regress._rerun.spelling import Spelling
from amp_regress._torch.loaders import with_fresh_workers


@dataclasses.dataclass(frozen=True)
class _MicroBatch:
    inputs: Any
    items_in_step: Any
    """The labels of all of the step's micro-batches, by which a model divides its summed loss."""
    batches_in_step: int
    ends_step: bool
    epoch: float | None
    """How far the training is when the step has ended; None in a replay."""


class TransformersAdapter(Adapter):
    def __init__(self, trainer: Any) -> None:
        arguments = trainer.args
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise needs_one_device("DeepSpeed or FSDP", "build it without them")
        if (count := max(arguments.world_size, arguments.n_gpu)) > 1:
            raise needs_one_device(str(count), "start one process with CUDA_VISIBLE_DEVICES=0")
        self._trainer, self.model, self.device = trainer, trainer.model, arguments.device
        self.is_16_bit = arguments.fp16 or arguments.bf16
        callbacks = trainer.callback_handler.callbacks
        self.left_out = not_from(("transformers.",), callbacks)
        self.reach = Reach(
            roots=[trainer],
            libraries=("transformers.", "trl.", "peft."),
            not_into=[trainer.train_dataset, trainer.eval_dataset, *callbacks],
        )

    def prepare(self, is_replay: bool, cleanup: contextlib.ExitStack) -> int | None:
        trainer, stop = self._trainer, _StopAtFirstStep()
        trainer.callback_handler.callbacks = [stop]
        trainer._memory_tracker.skip_memory_metrics = True  # Its thread would never be stopped.
        with contextlib.suppress(Prepared):
            trainer.train()
        if stop.loader is None:
            raise ValueError(f"{type(trainer).__name__}.train() returned without training")
        trainer.callback_handler.callbacks = []
        self.model = trainer.model  # `model_init` has built a new one.
        self._loader = stop.loader
        if getattr(self._loader, "persistent_workers", False):
            self._loader = with_fresh_workers(self._loader)
        self.reach = dataclasses.replace(self.reach, roots=[self._loader, trainer])
        return int(trainer.state.max_steps)

    def __iter__(self) -> Iterator[_MicroBatch]:
        accumulation, length = self._trainer.args.gradient_accumulation_steps, self._epoch_length()
        for epoch in itertools.count():
            if hasattr(self._loader, "set_epoch"):
                self._loader.set_epoch(epoch)
            batches, taken = iter(self._loader), 0
            while count := min(accumulation, length - taken):
                samples, items = self._fetch(batches, count)
                if not samples:
                    break
                taken += len(samples)
                yield from _micro_batches(samples, items, epoch + taken / length)
            if not taken:
                return

    def replayed(self, steps: list[list[Any]], first_step: int, are_raw: bool) -> list[Any]:
        self._trainer.state.global_step = first_step
        fetched = (self._fetch(iter(step), len(step)) for step in steps)
        return [each for samples, items in fetched for each in _micro_batches(samples, items, None)]

    def step(self, micro_batch: _MicroBatch) -> Any:
        trainer = self._trainer
        trainer.accelerator.gradient_state._set_sync_gradients(micro_batch.ends_step)
        trainer.current_gradient_accumulation_steps = micro_batch.batches_in_step
        share = trainer.training_step(
            trainer.model_wrapped, micro_batch.inputs, micro_batch.items_in_step
        )
        if micro_batch.ends_step:
            self._update()
            trainer.state.global_step += 1
            trainer.state.epoch = micro_batch.epoch or trainer.state.epoch
        return float(share) * micro_batch.batches_in_step

    def spellings(self, has_narrow_weights: bool) -> dict[str, Spelling]:
        def lines(arguments: str, dtype: str) -> str:
            weights = f"\ndtype=torch.{dtype}  # in from_pretrained" if has_narrow_weights else ""
            return f"{arguments}  # in TrainingArguments{weights}"

        return {
            "bf16": Spelling("Use bf16", lines("bf16=True, fp16=False", "bfloat16")),
            "fp16": Spelling(
                "Use fp16, which keeps three more bits", lines("fp16=True, bf16=False", "float32")
            ),
            "fp32": Spelling(
                "Train in fp32", lines("fp16=False, bf16=False, tf32=False", "float32")
            ),
            "fixed_scale": Spelling("", f"trainer.accelerator.scaler = {FIXED_SCALER}"),
        }

    def _epoch_length(self) -> int:
        """In micro-batches."""
        with contextlib.suppress(TypeError):  # The dataset is a stream.
            if isinstance(self._loader, Sized):
                return len(self._loader)
        return int(self._trainer.state.max_steps * self._trainer.args.gradient_accumulation_steps)

    def _fetch(self, batches: Iterator[Any], count: int) -> tuple[list[Any], Any]:
        samples, items = self._trainer.get_batch_samples(batches, count, self.device)
        return samples, items

    def _update(self) -> None:
        trainer = self._trainer
        model, limit = trainer.model_wrapped, trainer.args.max_grad_norm or 0
        if limit > 0 and hasattr(trainer, "_clip_grad_norm"):
            trainer._clip_grad_norm(model)
        else:  # Without a limit, the Trainer still unscales, to log the norm.
            trainer.accelerator.clip_grad_norm_(
                model.parameters(), limit if limit > 0 else math.inf
            )
        trainer.optimizer.step()
        if not (
            trainer.accelerator.optimizer_step_was_skipped or _needs_metric(trainer.lr_scheduler)
        ):
            trainer.lr_scheduler.step()
        model.zero_grad()


class _StopAtFirstStep:
    """A callback. The Trainer sends it no event ahead of this one."""

    loader: Any = None

    def on_train_begin(self, *_: object, train_dataloader: Any, **__: object) -> None:
        self.loader = train_dataloader
        raise Prepared


def _micro_batches(samples: list[Any], items: Any, epoch: float | None) -> Iterator[_MicroBatch]:
    for number, inputs in enumerate(samples, 1):
        yield _MicroBatch(inputs, items, len(samples), number == len(samples), epoch)


def _needs_metric(scheduler: Any) -> bool:
    """Such a schedule moves only after an evaluation."""
    takes = inspect.signature(scheduler.step).parameters
    return isinstance(scheduler, ReduceLROnPlateau) or "metrics" in takes
