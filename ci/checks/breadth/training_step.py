"""One training step of an architecture, and what became of it."""

import contextlib
import copy
import enum
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import amp_regress
from ci.checks.breadth.architecture import Architecture
from ci.checks.breadth.confirmation import is_confirmed


class Outcome(enum.Enum):
    """Each is worse than those above it."""

    HEALTHY = "healthy"
    TRUE_FAULT = "true fault"
    REFUSES_AUTOCAST = "raises under the CPU's autocast too"
    TOO_LARGE = "too large"
    NOT_ON_STOCK = "no stock CPU run"
    FALSE_ALARM = "FALSE ALARM"
    MISSED = "MISSED FAULT"
    ERROR = "ERROR"

    @property
    def fails(self) -> bool:
        return self.value.isupper()


class Result(NamedTuple):
    outcome: Outcome
    detail: str = ""


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]


def _trained(model: torch.nn.Module) -> set[str]:
    gradients = ((name, parameter.grad) for name, parameter in model.named_parameters())
    return {name for name, gradient in gradients if gradient is not None and gradient.any()}


def _raises_under_cpu_autocast(
    architecture: Architecture, model: torch.nn.Module, dtype: torch.dtype, error: Exception
) -> bool:
    """Then the model's own code mixes dtypes."""
    try:
        with torch.autocast("cpu", dtype):
            loss = architecture.loss(copy.deepcopy(model), "cpu")
        loss.backward()  # type: ignore[no-untyped-call]
    except Exception as stock_error:
        return type(stock_error) is type(error)
    return False


def _emulated_step(
    architecture: Architecture, model: torch.nn.Module, trained: set[str], dtype: torch.dtype
) -> Result:
    with amp_regress.emulate("a100"):
        torch.manual_seed(0)
        model = copy.deepcopy(model).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        scaler = torch.GradScaler(backoff_factor=1 / 16, enabled=dtype is torch.float16)
        with amp_regress.watch(model) as watch:
            scale = math.inf
            # Until a step is not skipped.
            while 1 <= scaler.get_scale() < scale:
                scale = scaler.get_scale()
                optimizer.zero_grad()
                with torch.autocast("cuda", dtype):
                    loss = architecture.loss(model, "cuda")
                scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
                scaler.step(optimizer)
                scaler.update()
    is_finite = math.isfinite(loss.item()) and all(p.isfinite().all() for p in model.parameters())
    # A scale that ends below 1 has skipped every step.
    is_sound = is_finite and scaler.get_scale() >= 1
    if (fault := watch.first_fault) is None:
        if watch.findings:
            first = watch.findings[0]
            place = f"{Path(first.file or '').name}:{first.line}"
            if first.kind == "lost_gradients":
                is_true = bool(trained - _trained(model))
            else:
                is_true = is_confirmed(architecture, model, dtype, first.module)
            outcome = Outcome.TRUE_FAULT if is_true else Outcome.FALSE_ALARM
            return Result(outcome, f"{first.kind}, {place}, {first.op}: {first.text}")
        return Result(Outcome.HEALTHY if is_sound else Outcome.MISSED)
    # An overflow in the forward pass is a fault even where a later op makes it finite again.
    overflowed = fault.phase == "forward" and fault.limit < abs(fault.reference or 0) < math.inf
    outcome = Outcome.FALSE_ALARM if is_sound and not overflowed else Outcome.TRUE_FAULT
    return Result(outcome, f"{fault.kind}, {fault.phase}, {fault.module}, {fault.op}")


def _in_precision(
    architecture: Architecture, model: torch.nn.Module, trained: set[str], dtype: torch.dtype
) -> Result:
    try:
        return _emulated_step(architecture, model, trained, dtype)
    except Exception as error:
        # CUDA refuses a mask value that the dtype cannot hold, where the CPU makes it infinite.
        if "without overflow" in str(error):
            return Result(Outcome.TRUE_FAULT, _first_line(error))
        is_own = _raises_under_cpu_autocast(architecture, model, dtype, error)
        return Result(Outcome.REFUSES_AUTOCAST if is_own else Outcome.ERROR, _first_line(error))


def _on_stock(
    architecture: Architecture, build: Callable[[], torch.nn.Module], max_parameters: int
) -> tuple[torch.nn.Module, set[str]] | Result:
    """The model and the parameters that get a gradient, or why there are none."""
    # Some constructors need real values.
    with contextlib.suppress(Exception), torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
        if count > max_parameters:
            return Result(Outcome.TOO_LARGE, f"{count:,} parameters")
    try:
        torch.manual_seed(0)
        model = build().train()
        trial = copy.deepcopy(model)
        (loss := architecture.loss(trial, "cpu")).backward()  # type: ignore[no-untyped-call]
    except Exception as error:
        return Result(Outcome.NOT_ON_STOCK, _first_line(error))
    if not loss.isfinite():
        return Result(Outcome.NOT_ON_STOCK, "the loss is not finite in fp32")
    return model, _trained(trial)


def check(architecture: Architecture, max_parameters: int) -> Result:
    """The worse of a bf16 step and an fp16 step, if a stock fp32 step is finite."""
    warnings.simplefilter("ignore")
    refusals = []
    for build in architecture.builds:
        if not isinstance(found := _on_stock(architecture, build, max_parameters), Result):
            break
        refusals.append(found)
    else:
        return refusals[0]
    model, trained = found
    results = []
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        outcome, detail = _in_precision(architecture, model, trained, dtype)
        results.append(Result(outcome, detail and f"{name}: {detail}"))
    return max(results, key=lambda result: list(Outcome).index(result.outcome))
