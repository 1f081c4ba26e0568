"""Adds each module's gradient norm, and a digest of the gradients' bits, to a run's trace."""

import torch

from amp_regress._core import checks
from amp_regress._observe.events import Listener, Update
from amp_regress._observe.model import parameters_of
from amp_regress._rerun.tracer import Tracer
from amp_regress._torch.tensors import unobserved


class GradientDigests(Listener):
    """For goldens and resumed runs only, since it brings every gradient to the host.

    It comes just after `tracer` among the listeners.
    """

    def __init__(self, model: torch.nn.Module, tracer: Tracer) -> None:
        self._core, self._tracer = checks.GradientDigests(list(model.named_parameters())), tracer
        self._shared = list(model.parameters()) if len(tracer.optimizers) > 1 else []
        self._recorded: dict[int, torch.Tensor | None] = {}
        self._has_gradients = False

    def after_backward(self) -> None:
        """A generator's backward pass adds to its critic's gradients, which nothing then uses."""
        self._has_gradients = True
        spent = {id(each) for done in self._tracer.updated for each in parameters_of(done)}
        leftovers = []
        with unobserved():
            for each in self._shared:
                if id(each) in spent:
                    leftovers.append((each, each.grad))
                    each.grad = self._recorded.get(id(each))
                else:
                    self._recorded[id(each)] = None if each.grad is None else each.grad.clone()
        try:
            self._core.record(self._tracer.scale)
        finally:
            for parameter, gradient in leftovers:
                parameter.grad = gradient

    def on_scaler_step(self, scaler: object, optimizer: object) -> None:
        if not self._has_gradients:  # They come from autograd.grad.
            self.after_backward()

    def on_update(self, update: Update) -> None:
        self.on_scaler_step(update.scaler, update.optimizer)

    def end_step(self) -> None:
        self._core.add_to_last_step(self._tracer.trace)
        self._recorded, self._has_gradients = {}, False
