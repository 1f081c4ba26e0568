"""One run of a user's loop, from the same state and with the same batches as every other."""

import contextlib
import math
from typing import Any

import torch

from amp_regress._core import diagnosis
from amp_regress._errors import UnsupportedError
from amp_regress._observe.events import Listener
from amp_regress._observe.line_values import LineValues
from amp_regress._observe.observer import Observer
from amp_regress._observe.source_lines import text_of
from amp_regress._observe.steps import FunctionSteps
from amp_regress._observe.watch_feed import ModuleFeed
from amp_regress._patches.live import edited_functions, run_setup
from amp_regress._patches.patch import Patch
from amp_regress._rerun.gradient_digests import GradientDigests
from amp_regress._rerun.loop import Loop, loss_in
from amp_regress._rerun.precision import Precision
from amp_regress._rerun.scaling import Scaling
from amp_regress._rerun.settings import Settings, computing_on
from amp_regress._rerun.snapshot import Snapshot
from amp_regress._rerun.tracer import Tracer


class Run:
    """The Python side of the core's `Run`. Only one is open at a time."""

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        must_repeat: bool = True,
        start: Snapshot | None = None,
        keeps_digests: bool = False,
        patch: Patch | None = None,
        values: LineValues | None = None,
    ) -> None:
        """`start` is another run's state between two steps, in place of the loop's first.

        `patch` is the one that the settings name, and `values` is filled in as the run goes.
        """
        self._loop, self._patch, self._values = loop, patch or Patch(), values
        written = loop.as_written
        own_precision = settings.precision == written.precision
        own_scaling = settings.has_scaling_of(written)
        self._should_repeat = (
            must_repeat
            and own_precision
            and own_scaling
            and (settings.gpu.id, settings.rounding_variant) == (written.gpu.id, 0)
            and not (settings.fp32_modules or settings.remedy or settings.patch)
            and not (settings.weights_seed or settings.bf16_modules)
        )
        if loop.setup.cast_dtype and not own_precision:
            _find_whether_it_checks_dtypes(loop, settings)
        self._is_fixed_as_written = own_precision and own_scaling and written.scaler == "static"
        self.exception: Exception | None = None
        self.calls = 0
        self.listeners: list[Listener] = []
        with contextlib.ExitStack() as stack:
            self._emulation = stack.enter_context(
                computing_on(settings.gpu, settings.rounding_variant)
            )
            loop.rewind()
            stack.enter_context(edited_functions(self._patch.files))
            if values is not None:
                stack.enter_context(values.noted(Run._call.__code__))
            if start is not None:
                start.restore()
            tracer = self._tracer = Tracer(loop.view, loop.setup.optimizers)
            self._digests = [GradientDigests(loop.model, tracer)] if keeps_digests else []
            self.trace = tracer.trace
            self._precision = Precision(loop.setup, settings, own_precision)
            tracer.fixed_scale = loop.fixed_scale
            self.scaling = tracer.scaling = Scaling(
                loop.setup, settings, own_scaling, loop.fixed_scale, loop.parameters
            )
            self._apply_settings()
            self._calls = stack.enter_context(contextlib.closing(loop.calls()))
            self._stack = stack.pop_all()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def loss_scale(self) -> float:
        return self.scaling.scale()

    def state(self) -> dict[str, torch.Tensor]:
        return self._loop.view.state(self._loop.setup.optimizers)

    def train(self, until_step: int) -> None:
        while len(self.trace) < until_step and not self.trace.has_ended():
            self.step()

    def step(self, watch: diagnosis.Watch | None = None) -> None:
        setup, tracer = self._loop.setup, self._tracer
        tracer.watch, tracer.scale = watch, self.scaling.scale_on_gradients()
        listeners = [
            *self.listeners,
            tracer,
            *self._digests,
            tracer.penalty,
            self.scaling,
            self._precision,
        ]
        if watch is not None:
            listeners.append(ModuleFeed(watch))
        losses: list[float | None] = []
        with Observer(listeners, FunctionSteps(), self._loop.view):
            while len(losses) < setup.calls_per_step and not tracer.updated:
                losses.append(loss_in(self._call(next(self._calls))))
                if self.exception is not None:
                    return
        if self._should_repeat and len(self.trace) == 0:
            self._loop.require_repeat(losses[0])
        known = [loss for loss in losses if loss is not None]
        was_dropped = bool(setup.optimizers) and not tracer.updated
        tracer.end_step(was_dropped, sum(known) / len(known) if known else None)
        for digests in self._digests:
            digests.end_step()
        if self._is_fixed_as_written and not math.isfinite(self.trace[-1].grad_norm):
            setup.overflows_at_fixed_scale = True

    def restart(self) -> None:
        """Leaves the user's objects as a new process would build them. The batches go on."""
        self._loop.snapshot.restore()
        self._apply_settings()

    def _apply_settings(self) -> None:
        tensors = [*self._loop.snapshot.all_of(torch.Tensor), *self.state().values()]
        self._precision.convert(self._loop.view, tensors)
        if self._patch.setup:
            run_setup(self._patch.setup, self._loop.variables())
        for scaler in self._loop.setup.scalers:
            self.scaling.adjust(scaler)

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        self.calls += 1
        try:
            with self._precision.applied():
                return self._loop.step(*self._precision.cast_inputs(arguments))
        except UnsupportedError:
            raise
        except Exception as error:
            self.exception = error
            if self._values is not None:
                self._values.note_error(error)
            self.trace.error = f"{type(error).__name__}: {text_of(error)}"
            return None
        finally:
            if self._emulation is not None:
                self.trace.unemulated_ops = self._emulation.unemulated_ops


def _find_whether_it_checks_dtypes(loop: Loop, settings: Settings) -> None:
    """Tensors only lie about their dtype for a loop that throws otherwise, and not then."""
    known = loop.setup.checks_dtypes
    if settings.precision in known:
        return
    for disguises in (False, True):
        known[settings.precision] = disguises
        with Run(loop, settings) as run:
            run.step()
        if run.exception is None:
            return
    known[settings.precision] = False
