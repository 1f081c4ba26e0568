"""Compares each module's gradients with those of fp32, from the same weights and batch."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from amp_regress._hooks import intercepted, unobserved
from amp_regress._loop import Loop
from amp_regress._run import Run
from amp_regress._settings import Settings

# A gradient that is zero in exact arithmetic, such as that of a bias ahead of a normalisation, is
# all rounding. So no module's is taken to be smaller than this share of the whole model's.
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class GradientError:
    module: str
    error: float
    """The norm of the difference, over the norm of the fp32 gradient."""


def gradient_errors(loop: Loop, settings: Settings, scale: float) -> list[GradientError]:
    """For each module that has parameters of its own, largest first.

    A dynamic scaler starts at `scale`.
    """
    reference = _first_gradients(loop, Settings(settings.gpu, "fp32", "off"), 1)
    gradients = _first_gradients(loop, settings, scale)
    squares: dict[str, float] = collections.defaultdict(float)
    errors: dict[str, float] = collections.defaultdict(float)
    with unobserved():
        for name in {**reference, **gradients}:
            module = name.rpartition(".")[0]
            exact = reference.get(name, torch.zeros(())).double()
            squares[module] += float(exact.square().sum())
            errors[module] += float((exact - gradients.get(name, 0)).square().sum())
    least = max(_LEAST_SHARE**2 * sum(squares.values()), math.ulp(0))
    shares = {name: math.sqrt(errors[name] / max(squares[name], least)) for name in errors}
    found = [GradientError(name, math.inf if math.isnan(x) else x) for name, x in shares.items()]
    return sorted(found, key=lambda each: -each.error)


def _first_gradients(loop: Loop, settings: Settings, scale: float) -> dict[str, torch.Tensor]:
    gradients: dict[str, torch.Tensor] = {}

    def keep(scale_on_them: float) -> None:
        with unobserved():
            for name, parameter in loop.model.named_parameters():
                if parameter.grad is not None:
                    gradient = parameter.grad.to_dense().to("cpu", torch.float32)
                    gradients[name] = gradient / scale_on_them

    while True:
        with Run(loop, settings, must_repeat=False) as run, _without_dropout():
            run.on_gradients = keep
            if settings.scaler == "dynamic":
                run.scaling.set_scale(scale)
            run.step()
        if run.exception is not None:
            raise run.exception
        if settings.scaler != "dynamic" or scale <= 1 or math.isfinite(run.trace[0].grad_norm):
            return gradients
        scale /= 2


@contextlib.contextmanager
def _without_dropout() -> Iterator[None]:
    """A GPU's kernels need not draw the same mask in two dtypes."""

    def zeroed(position: int, name: str) -> Callable[..., Any]:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                return original(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return original(*args, **{**kwargs, name: 0.0})

        return call

    functional = torch.nn.functional
    with (
        intercepted(functional, "dropout", zeroed(1, "p")),
        intercepted(functional, "scaled_dot_product_attention", zeroed(4, "dropout_p")),
    ):
        yield
