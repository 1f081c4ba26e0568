"""Watches a user's own loop while it runs, for its first fault, its findings and its headroom."""

import contextlib
import math

from torch.nn import Module

from amp_regress._core import diagnosis
from amp_regress._core.diagnosis import Fault, Finding, Headroom
from amp_regress._emulation.placement import count_as_gpus
from amp_regress._observe.allow import Allow, allow_rules
from amp_regress._observe.model import ModelView, require_model
from amp_regress._observe.observer import Observer
from amp_regress._observe.steps import ModelSteps
from amp_regress._observe.watch_feed import LoopFeed


class Watch:
    """What `watch` returns. It can be read inside the `with` block, and after it.

    Examples:
        >>> with amp_regress.emulate("a100"), amp_regress.watch(model) as watch:
        ...     losses = [step(batch) for batch in batches]
        >>> watch.steps, watch.first_fault, watch.findings
        (4, None, [])
    """

    def __init__(
        self, model: Module, loss_scale: float = 1.0, allow: Allow = None, each_op: bool = False
    ) -> None:
        require_model(model)
        require_loss_scale(loss_scale)
        self._options = diagnosis.WatchOptions(allow_rules(allow), reads_once_a_step=not each_op)
        self._model = model
        self._fixed_scale = loss_scale
        self._core: diagnosis.Watch | None = None
        self._hooks = contextlib.ExitStack()
        self._feed: LoopFeed | None = None

    @property
    def first_fault(self) -> Fault | None:
        """The first op that made a non-finite value that matters, or None."""
        return self._started().first_fault()

    @property
    def findings(self) -> list[Finding]:
        """Finite damage at single ops, worst first, without what `allow` has set aside."""
        return self._started().findings()

    @property
    def gradient_error(self) -> float | None:
        """How far the gradients are from those of the fp32 shadow, relative to their L2 norm."""
        return self._started().measured().gradient_error

    @property
    def output_error(self) -> float | None:
        """The same for the model's outputs, where there is no `gradient_error`."""
        return self._started().measured().output_error

    @property
    def headroom(self) -> Headroom:
        """The ops that came closest to overflow, and the share of gradients that underflowed."""
        return self._started().headroom()

    @property
    def steps(self) -> int:
        """The optimiser steps so far, taken or skipped."""
        return self._feed.steps if self._feed else 0

    def __repr__(self) -> str:
        if self._core is None:
            return "<a watch that has not begun>"
        fault, findings = self.first_fault, self.findings
        if fault is None and not findings:
            steps = f"{self.steps} step{'' if self.steps == 1 else 's'}"
            measured = self._core.measured()
            gaps = "".join(f"Not checked: {gap}\n" for gap in measured.gaps)
            figures = measured.summary() + self.headroom.summary()
            return f"no fault in {steps}\n{figures}{gaps}".rstrip()
        parts = [fault.summary() if fault else "", diagnosis.describe_findings(findings)]
        return "\n".join(filter(None, parts)).rstrip()

    def details(self) -> str:
        """More than `print` gives: the op's tensors, every finding, errors and headroom."""
        measured = str(self._started().measured()) or None
        parts = [self.first_fault, *self.findings, measured, f"Headroom\n{self.headroom}"]
        return "\n".join(str(part) for part in parts if part is not None).rstrip()

    def __enter__(self) -> "Watch":
        if self._core is not None:
            raise RuntimeError("a watch runs once; call amp_regress.watch(model) for another")
        count_as_gpus(self._model)
        view = ModelView(self._model)
        with contextlib.ExitStack() as hooks:
            core = self._core = diagnosis.Watch(self._options)
            hooks.callback(core.stop)
            self._feed = LoopFeed(core, view, self._fixed_scale)
            hooks.callback(self._feed.release)
            hooks.enter_context(Observer([self._feed], ModelSteps(view), view))
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    def _started(self) -> diagnosis.Watch:
        if self._core is None:
            raise RuntimeError("use it as `with amp_regress.watch(model) as watch:`")
        return self._core


def watch(
    model: Module, *, loss_scale: float = 1.0, allow: Allow = None, each_op: bool = False
) -> Watch:
    """Checks every op of this thread inside the returned context: forward, backward and update.

    It changes no result, and reruns nothing. Enter it inside any `emulate`, and print it
    afterwards.

    Args:
        model: Gives the modules their names. A `torch.compile` or DDP wrapper is looked through.
        loss_scale: A fixed factor by which the loop multiplies its loss without a GradScaler.
        allow: Rules for faults and findings to set aside, such as `["mlp.act", "model.py:41"]`.
        each_op: A real GPU is read once a step. This waits for it after every op, which is slower,
            and lets a fault say what fp32 gives.

    Examples:
        >>> with amp_regress.emulate("a100"), amp_regress.watch(model) as watch:
        ...     loss = step(too_large[0])
        >>> watch.first_fault.module, watch.first_fault.op, watch.first_fault.kind
        ('0', 'aten::_to_copy', 'overflow')
    """
    return Watch(model, loss_scale, allow, each_op)


def require_loss_scale(loss_scale: float) -> None:
    if not 0 < loss_scale < math.inf:
        raise ValueError(f"loss_scale must be positive and finite, not {loss_scale}")
