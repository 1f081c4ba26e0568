"""How a user's loop is to be run, and on which GPU."""

import contextlib
from dataclasses import dataclass, fields
from typing import Any

import torch

from amp_regress._core import Gpu, checks, real_gpu
from amp_regress._emulation.context import current_emulation, emulate
from amp_regress._observe.training_setup import NARROW_NAMES, TrainingSetup
from amp_regress._rerun.resume_point import ResumePoint
from amp_regress._torch.tensors import unobserved

DEFAULT_GPU = "a100"
DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,  # Of all but the operands of its linear layers.
}

UNSCALE_FIRST, FP32_WEIGHTS = "unscale_first", "fp32_weights"
UNSCALE_ONCE, NO_AUTOCAST_CACHE = "unscale_once", "no_autocast_cache"
FP32_STATE, ADD_AUTOCAST = "fp32_state", "fp32_weights_with_autocast"
HOLD_SCHEDULE, KEEP_CASTS = "hold_schedule", "keep_casts"
# Changes to the loop itself that a rerun can make by interception: each in words, and any lines
# that apply it.
REMEDIES = {
    KEEP_CASTS: (
        "Have torch.compile keep the roundings of eager mode",
        "torch._inductor.config.emulate_precision_casts = True  # ahead of the first compiled call",
    ),
    UNSCALE_FIRST: (
        "Unscale the gradients before clipping or otherwise changing them",
        "scaler.unscale_(optimizer)  # after the last backward()",
    ),
    FP32_WEIGHTS: ("Keep the weights in fp32, and leave the casts to autocast", "model.float()"),
    UNSCALE_ONCE: (
        "Unscale the gradients once, for the same optimiser that the scaler steps",
        "",
    ),
    NO_AUTOCAST_CACHE: (
        "Switch off autocast's cache of cast weights, with cache_enabled=False",
        "",
    ),
    FP32_STATE: (
        "Keep the state that is not trained, such as averages and buffers, in fp32",
        "",
    ),
    ADD_AUTOCAST: ("Keep the weights in fp32, and compute in 16 bits under autocast", ""),
    HOLD_SCHEDULE: (
        "Hold the learning-rate schedule on a step that the scaler skips",
        "scale = scaler.get_scale(); scaler.step(optimizer); scaler.update()\n"
        "if scaler.get_scale() >= scale: scheduler.step()",
    ),
}
# These are only tried for some causes.
CAUSES_OF_REMEDY = {
    UNSCALE_FIRST: ("changed_while_scaled", "overflow_hidden"),
    UNSCALE_ONCE: ("unscaled_twice",),
    HOLD_SCHEDULE: ("advanced_on_skipped_step",),
    NO_AUTOCAST_CACHE: ("autocast_cache",),
    FP32_STATE: ("updates_rounded_away",),
    ADD_AUTOCAST: ("updates_rounded_away", "rounded_to_singularity"),
}


@dataclass(frozen=True)
class Settings:
    """As in harness/diagnosis/reruns/training_loop.h, with the names that a cell's name uses."""

    gpu: Gpu
    precision: str
    scaler: str
    loss_scale: float | None = None
    fp32_modules: tuple[str, ...] = ()
    remedy: str = ""
    patch: int = 0
    weights_seed: int = 0
    bf16_modules: tuple[str, ...] = ()
    rounding_variant: int = 0

    def packed(self) -> tuple[Any, ...]:
        """For another process."""
        gpu = self.gpu
        described = gpu.profile if gpu.emulated else (gpu.index, gpu.name, gpu.capability)
        return (described, *(getattr(self, each.name) for each in fields(self)[1:]))

    @staticmethod
    def unpacked(values: tuple[Any, ...]) -> "Settings":
        return Settings(
            emulate(values[0]).gpu if isinstance(values[0], str) else real_gpu(*values[0]),
            *values[1:],
        )

    def has_scaling_of(self, written: "Settings") -> bool:
        return self.scaler == written.scaler and self.loss_scale in (None, written.loss_scale)

    def cell(self, scenario: str) -> str:
        return f"{scenario}/{self.gpu.id}/{self.precision}/none/{self.scaler}"


def settings_of(setup: TrainingSetup, gpu: Gpu, fixed_scale: float) -> Settings:
    """Those that a loop was written with."""
    wide = "tf32" if setup.allows_tf32 and gpu.has_tf32 else "fp32"
    precision = NARROW_NAMES[setup.narrow_dtype] if setup.narrow_dtype else wide
    precision = "fp8" if setup.uses_fp8 else precision
    if setup.scalers:
        return Settings(gpu, precision, "double" if setup.scales_twice else "dynamic")
    if fixed_scale != 1:
        return Settings(gpu, precision, "static", fixed_scale)
    return Settings(gpu, precision, "off")


def remedies_for(setup: TrainingSetup, has_narrow_weights: bool) -> list[str]:
    applies = {
        KEEP_CASTS: setup.has_compiled_code,
        UNSCALE_ONCE: bool(setup.scalers),
        UNSCALE_FIRST: bool(setup.scalers),
        HOLD_SCHEDULE: bool(setup.scalers),
        FP32_WEIGHTS: has_narrow_weights and setup.autocast_dtype is not None,
        NO_AUTOCAST_CACHE: setup.autocast_dtype is not None,
        FP32_STATE: not has_narrow_weights,
        ADD_AUTOCAST: has_narrow_weights and setup.autocast_dtype is None,
    }
    return [name for name in applies if applies[name]]


def is_real(gpu: Gpu) -> bool:
    return gpu.id.startswith("cuda")


def device_type(gpu: Gpu) -> str:
    """As a training script would name it."""
    return "cuda" if gpu.emulated or is_real(gpu) else "cpu"


def computing_on(gpu: Gpu, rounding_variant: int = 0) -> contextlib.AbstractContextManager[Any]:
    if gpu.emulated:
        return emulate(gpu, rounding_variant=rounding_variant)
    return contextlib.nullcontext()


def choose_gpu(
    model: torch.nn.Module, asked: str | Gpu | None, resume_point: ResumePoint | None
) -> Gpu:
    # A tensor's own `device` says "cuda" under emulation too.
    with unobserved():
        device = next((each.device for each in model.parameters() if each.is_cuda), None)
    if device is not None:
        if asked is not None:
            raise ValueError(
                f"cannot emulate {asked} for a model that is on a real GPU: build the model inside "
                "`with amp_regress.emulate(...)`, or leave `gpu` out"
            )
        name = torch.cuda.get_device_name(device)
        return real_gpu(device.index, name, torch.cuda.get_device_capability(device))
    if asked := asked or (resume_point.gpu if resume_point else None):
        return emulate(asked).gpu
    if emulation := current_emulation():
        return emulation.gpu
    return checks.plain_cpu() if resume_point else emulate(DEFAULT_GPU).gpu
