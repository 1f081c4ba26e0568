"""Runs one step of a loop for its gradients."""

import collections
import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import Module

from amp_regress._checks.activations import Keeping, Replacing
from amp_regress._checks.same_noise import same_noise
from amp_regress._observe.events import Listener, Update
from amp_regress._observe.model import ModelView, parameters_of
from amp_regress._rerun.loop import Loop
from amp_regress._rerun.run import Run
from amp_regress._rerun.scaling import Scaling
from amp_regress._rerun.settings import Settings
from amp_regress._rerun.snapshot import Snapshot
from amp_regress._torch.modes import in_mode
from amp_regress._torch.tensors import unobserved, values_of

Gradients = dict[int, torch.Tensor]
"""By the parameter's place in `Loop.parameters`."""


@dataclass(frozen=True)
class Moment:
    """Where in a run gradients are compared."""

    scale: float
    """A dynamic scaler starts here, and backs off as far as it has to."""
    state: Snapshot | None = None
    """None for the one that the loop begins in."""


def module_names(loop: Loop) -> list[str]:
    """For each of `Loop.parameters`: its module, also where that is no part of the model."""
    names = {id(each): name.rpartition(".")[0] for name, each in loop.view.parameters().items()}
    modules = loop.snapshot.all_of(Module)
    inner = {id(child) for module in modules for child in module.children()}
    counts: collections.Counter[str] = collections.Counter()

    def beside(kind: str) -> str:
        counts[kind] += 1
        return f"{kind}{f' {counts[kind]}' if counts[kind] > 1 else ''} beside the model"

    strangers = {id(each) for each in loop.parameters} - names.keys()
    for root in (module for module in modules if strangers and id(module) not in inner):
        own = ModelView(root).parameters().items()
        if paths := {id(p): n.rpartition(".")[0] for n, p in own if id(p) in strangers}:
            label = beside(f"the {type(root).__name__}")
            names |= {key: f"{path} of {label}" if path else label for key, path in paths.items()}
            strangers -= paths.keys()
    return [
        names[id(each)] if id(each) in names else beside(f"the {list(each.shape)} parameter")
        for each in loop.parameters
    ]


def gradients_at(
    loop: Loop,
    settings: Settings,
    moment: Moment,
    *,
    mode: Keeping | Replacing | None = None,
    nudge: float = 0,
) -> Gradients:
    """`nudge` first moves each weight by up to that share of itself."""
    scale = moment.scale
    while True:
        with Run(loop, settings, must_repeat=False, start=moment.state) as run, same_noise():
            if nudge:
                _nudge_weights(loop, nudge)
            if settings.scaler == "dynamic":
                run.scaling.set_scale(scale)
            keeper = _GradientKeeper(loop.parameters, run.scaling)
            run.listeners.append(keeper)
            _step(run, mode)
        if run.exception is not None:
            raise run.exception
        is_finite = math.isfinite(run.trace[0].grad_norm)
        if settings.scaler != "dynamic" or scale <= 1 or is_finite:
            return keeper.gradients
        scale /= 2


def _step(run: Run, mode: Keeping | Replacing | None) -> None:
    with contextlib.ExitStack() as stack:
        if mode is not None:
            mode.begin()
            run.listeners.append(mode)
            stack.enter_context(in_mode(lambda: mode))
        run.step()


def _nudge_weights(loop: Loop, share: float) -> None:
    """At random, since weights that were stored in 16 bits would not move by being rounded."""
    generator = torch.Generator().manual_seed(0)
    with unobserved():
        for weight in map(values_of, filter(torch.is_floating_point, loop.parameters)):
            noise = torch.empty(weight.shape, device="cpu").uniform_(-1, 1, generator=generator)
            weight.addcmul_(weight.clone(), noise.to(weight.device), value=share)


class _GradientKeeper(Listener):
    """What counts is what the optimiser gets, after the loop's unscaling and clipping."""

    def __init__(self, parameters: Sequence[torch.Tensor], scaling: Scaling) -> None:
        self.gradients: Gradients = {}
        self._scaling = scaling
        self._pending = {id(each): (place, each) for place, each in enumerate(parameters)}

    def after_backward(self) -> None:
        self._keep(self._scaling.scale_on_gradients(), self._pending.values())

    def on_update(self, update: Update) -> None:
        if update.withheld:
            return
        keys = map(id, parameters_of(update.optimizer))
        own = [self._pending.pop(key) for key in keys if key in self._pending]
        fused_scale = getattr(update.optimizer, "grad_scale", None)
        with unobserved():
            self._keep(1 if fused_scale is None else float(fused_scale), own)

    def _keep(self, scale: float, placed: Iterable[tuple[int, torch.Tensor]]) -> None:
        with unobserved():
            for place, parameter in placed:
                if (gradient := parameter.grad) is None:
                    self.gradients.pop(place, None)
                    continue
                dense = gradient.to_dense() if gradient.is_sparse else values_of(gradient)
                real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
                self.gradients[place] = real.to("cpu", torch.float32) / scale
