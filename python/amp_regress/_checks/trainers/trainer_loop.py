"""Makes a loop that can be rerun from a framework's trainer."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch

from amp_regress._checks.trainers import lightning
from amp_regress._checks.trainers.adapter import Adapter, is_instance
from amp_regress._checks.trainers.transformers import TransformersAdapter
from amp_regress._core import Gpu
from amp_regress._emulation.context import current_emulation, emulate
from amp_regress._recording.replay import resume_point_of
from amp_regress._rerun.accelerate_state import keeping_accelerate_state
from amp_regress._rerun.loop import Loop
from amp_regress._rerun.pause import rerunning
from amp_regress._rerun.resume_point import ResumePoint
from amp_regress._rerun.saved_memory import sparing_frozen_weights
from amp_regress._rerun.settings import DEFAULT_GPU
from amp_regress._rerun.snapshot import Snapshot


def adapter_for(trainer: Any, module: Any, data: Any) -> Adapter | None:
    """None if `trainer` is no trainer."""
    if is_instance(trainer, "transformers.trainer", "Trainer"):
        if module is not None or data is not None:
            raise TypeError("a Trainer brings its own model and batches, so pass it alone")
        return TransformersAdapter(trainer)
    for package in lightning.PACKAGES:
        if is_instance(trainer, package, "Trainer"):
            module = trainer.lightning_module if module is None else module
            return lightning.LightningAdapter(package, trainer, module, data)
    return None


@contextlib.contextmanager
def trainer_loop(
    adapter: Adapter,
    *,
    recording: str | os.PathLike[str] | None,
    steps: int | None,
    gpu: str | Gpu | None,
    loss_scale: float,
) -> Iterator[Loop]:
    is_on_gpu = adapter.device.type == "cuda"
    if not is_on_gpu and (recording is None or gpu is not None):
        raise _built_for_another_device(adapter)
    is_real = is_on_gpu and current_emulation() is None and torch.cuda.is_available()
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_accelerate_state())
        stack.enter_context(rerunning())
        if recording is None:
            stack.enter_context(sparing_frozen_weights())
        with contextlib.ExitStack() as setup:
            if is_on_gpu and not is_real and current_emulation() is None:
                setup.enter_context(emulate(gpu or DEFAULT_GPU))
            setup.enter_context(torch.enable_grad())
            # The loop's own snapshot is of the trainer that has been set up.
            stack.callback(Snapshot(None, [adapter.model], is_real, adapter.reach).restore)
            planned_steps = adapter.prepare(recording is not None, stack)
            resume_point = None
            if recording is not None:
                resume_point = _replayed(adapter, resume_point_of(recording, adapter.model))
        loop = Loop(
            adapter.model,
            adapter.step,
            adapter,
            resume_point=resume_point,
            steps=steps,
            gpu=gpu,
            loss_scale=loss_scale,
            reach=adapter.reach,
            planned_steps=None if resume_point else planned_steps,
        )
        if not is_on_gpu and loop.gpu.emulated:
            raise _built_for_another_device(adapter)
        stack.enter_context(loop)
        # A module that uses autocast by itself is not mended in the trainer's settings.
        if adapter.is_16_bit or loop.setup.autocast_dtype is None:
            loop.spellings = adapter.spellings(loop.has_narrow_weights)
        if names := ", ".join(dict.fromkeys(type(each).__name__ for each in adapter.left_out)):
            loop.own_notes.append(
                f"these callbacks did not run, nor did what they change: {names}."
            )
        yield loop


def _replayed(adapter: Adapter, point: ResumePoint) -> ResumePoint:
    if point.batch_source == "forward":
        raise ValueError(
            f"{point.name} holds a model's arguments, and a trainer needs batches: replay it with "
            "`amp_regress check --recording`"
        )
    batches = iter(point.batches)
    steps = [list(itertools.islice(batches, count)) for count in point.batches_in_steps]
    replayed = adapter.replayed(steps, point.first_step, point.batch_source == "loader")
    return dataclasses.replace(point, batches=replayed)


def _built_for_another_device(adapter: Adapter) -> ValueError:
    """Both frameworks then change fp16 to another precision, which would pass for healthy."""
    return ValueError(
        f"this trainer was built for the device {adapter.device}, so it does not train as on a "
        "GPU: build it, and its arguments, inside `with amp_regress.emulate(...)`"
    )
