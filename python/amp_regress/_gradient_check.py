"""Compares each module's gradients with those of fp32, from the same weights and batch."""

import collections
import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from amp_regress._hooks import in_mode, intercepted, parameters_of, unobserved
from amp_regress._loop import Loop
from amp_regress._run import Run
from amp_regress._settings import DTYPES, NARROW_NAMES, Settings

# A gradient that is zero in exact arithmetic, such as that of a bias ahead of a normalisation, is
# all rounding. So no module's is taken to be smaller than this share of the whole model's.
_LEAST_SHARE = 1e-3
# See "The gradients' bound" in docs/python_checks.md.
_LEAST_BOUNDS = {"fp32": 0.2, "tf32": 0.2, "fp16": 0.2, "bf16": 0.4}
_SENSITIVITY_MARGIN = 10
# Magnified rounding turns a gradient. One that has shrunk to this share of its length is lost.
_LOST_BELOW = 0.25

_DRAWS = ("rand", "randn", "rand_like", "randn_like")
_FILLS = ("normal_", "uniform_", "exponential_")

Gradients = dict[str, torch.Tensor]


@dataclass(frozen=True)
class GradientDistance:
    module: str
    error: float
    """The norm of the difference, over the norm of the fp32 gradient."""
    bound: float


def gradient_errors(
    loop: Loop, settings: Settings, scale: float, bound: float | None
) -> list[GradientDistance]:
    """For each module that has parameters of its own, largest first.

    A dynamic scaler starts at `scale`. Without a `bound`, each module gets its own.
    """
    control = Settings(settings.gpu, "fp32", "off")
    reference = _first_gradients(loop, control)
    gradients = _first_gradients(loop, settings, scale)
    errors = _distances(gradients, reference)
    least = _LEAST_BOUNDS[settings.precision] if bound is None else bound
    bounds = dict.fromkeys(errors, least)
    if bound is None and any(error > least for error in errors.values()):
        # ReLU and batch norm magnify any rounding, also in a model that trains well.
        dtype = torch.float16 if settings.precision == "tf32" else DTYPES[settings.precision]
        nudged = _first_gradients(loop, control, nudge=torch.finfo(dtype).eps / 2)
        moves = {name: x for name, x in _distances(nudged, reference).items() if x < math.inf}
        typical = statistics.median(moves.values() or [0])
        lengths = _norms(gradients)
        for name, length in _norms(reference).items():
            if lengths[name] >= _LOST_BELOW * length:
                bounds[name] = max(least, _SENSITIVITY_MARGIN * max(moves.get(name, 0), typical))
    found = [GradientDistance(name, error, bounds[name]) for name, error in errors.items()]
    return sorted(found, key=lambda each: -each.error)


def _norms(gradients: Gradients, minus: Gradients | None = None) -> dict[str, float]:
    """By module."""
    norms: dict[str, float] = collections.defaultdict(float)
    minus = minus or {}
    with unobserved():
        for name in {**gradients, **minus}:
            difference = gradients.get(name, torch.zeros(())).double() - minus.get(name, 0)
            module = name.rpartition(".")[0]
            norms[module] = math.hypot(norms[module], float(difference.norm()))
    return norms


def _distances(gradients: Gradients, reference: Gradients) -> dict[str, float]:
    lengths = _norms(reference)
    least = max(_LEAST_SHARE * math.hypot(*lengths.values()), math.ulp(0))
    shares = {
        name: x / max(lengths[name], least) for name, x in _norms(gradients, reference).items()
    }
    return {name: math.inf if math.isnan(share) else share for name, share in shares.items()}


def _nudge_weights(loop: Loop, share: float) -> None:
    """At random, since weights that were stored in 16 bits would not move by being rounded."""
    generator = torch.Generator().manual_seed(0)
    with unobserved():
        for weight in filter(torch.is_floating_point, loop.parameters):
            noise = torch.empty(weight.shape, device="cpu").uniform_(-1, 1, generator=generator)
            weight.addcmul_(weight.clone(), noise.to(weight.device), value=share)


def _first_gradients(
    loop: Loop, settings: Settings, scale: float = 1, nudge: float = 0
) -> Gradients:
    gradients: Gradients = {}
    pending: dict[int, tuple[str, torch.Tensor]] = {}

    def keep(scale_on_them: float, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        with unobserved():
            for name, parameter in named:
                if parameter.grad is not None:
                    gradient = parameter.grad.to_dense().to("cpu", torch.float32)
                    gradients[name] = gradient / scale_on_them

    def before_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What counts is what the optimiser gets, after the loop's unscaling and clipping."""
        if any(map(callable, (*args[1:], *kwargs.values()))):
            return  # A closure has yet to compute them.
        own = [pending.pop(id(each)) for each in parameters_of(optimizer) if id(each) in pending]
        fused_scale = getattr(optimizer, "grad_scale", None)
        with unobserved():
            keep(1 if fused_scale is None else float(fused_scale), own)

    while True:
        pending.update({id(each): (name, each) for name, each in loop.model.named_parameters()})
        with (
            Run(loop, settings, must_repeat=False) as run,
            register_optimizer_step_pre_hook(before_update),
            _without_dropout(),
            in_mode(_NoiseFromFp32),
        ):
            run.on_gradients = lambda scale_on_them: keep(scale_on_them, pending.values())
            if settings.scaler == "dynamic":
                run.scaling.set_scale(scale)
            if nudge:
                _nudge_weights(loop, nudge)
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


class _NoiseFromFp32(TorchFunctionMode):
    """One random state gives other noise in each dtype, as in a VAE's or a diffusion's step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DRAWS and kwargs.get("out") is None:
            dtype = kwargs.get("dtype") or (getattr(args[0], "dtype", None) if args else None)
            if dtype in NARROW_NAMES:
                return func(*args, **{**kwargs, "dtype": torch.float32}).to(dtype)
        elif name in _FILLS and args and args[0].dtype in NARROW_NAMES:
            wide = torch.empty_like(args[0], dtype=torch.float32)
            return args[0].copy_(func(wide, *args[1:], **kwargs))
        return func(*args, **kwargs)
