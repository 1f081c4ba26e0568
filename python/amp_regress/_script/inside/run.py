"""Watches one thread of a command, in the first run or a rerun."""

import contextlib
import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from amp_regress._compiled.regions import as_inductor_computes
from amp_regress._core import Gpu, checks, diagnosis, placement, real_gpu
from amp_regress._core.diagnosis import Fault
from amp_regress._emulation.context import Emulation, emulate, whole_command
from amp_regress._errors import UnemulatedOpWarning
from amp_regress._observe.events import Listener, Update
from amp_regress._observe.line_values import LineValues
from amp_regress._observe.observer import Observer
from amp_regress._observe.training_setup import NARROW_NAMES, SetupListener, TrainingSetup
from amp_regress._script.inside.models import Models
from amp_regress._script.inside.replay import ScriptReplay
from amp_regress._script.inside.steps import ScriptSteps
from amp_regress._script.inside.tracer import ScriptTracer
from amp_regress._torch.tensors import local_part, without_modes

Change = contextlib.AbstractContextManager[object]


def gpu_of(profile: str | None) -> Gpu:
    """A real one is not asked for its name, since the script may yet choose among several."""
    return emulate(profile).gpu if profile else real_gpu(0, "GPU", (8, 0))


def computing_as(gpu: Gpu) -> contextlib.AbstractContextManager[Emulation | None]:
    return whole_command(gpu) if gpu.emulated else as_inductor_computes()


class ScriptRun(Listener):
    """A context, in which the GPU is emulated and every op is watched."""

    def __init__(
        self,
        gpu: Gpu,
        options: diagnosis.WatchOptions,
        limit: int | None,
        replay: ScriptReplay | None = None,
        is_cell: bool = False,
    ) -> None:
        self.models = Models()
        self.steps = ScriptSteps(self.models, limit, replay.first_step if replay else 0)
        self.setup = TrainingSetup()
        self.nonfinite_state: Fault | None = None
        self.values: LineValues | None = None
        """Only in a rerun that a patch may build on."""
        self._trains_on_gpu = False
        self.on_models: list[Callable[[], None]] = []
        """Called when the models are found, and when they change."""
        self.first_listeners: list[Listener] = []
        self.last_listeners: list[Listener] = []
        self.gpu, self._options = gpu, options
        self._computing = emulate if is_cell and gpu.emulated else computing_as
        if replay is not None:
            self.first_listeners.append(replay.listener(self.models, self.steps))
        self._state_sizes: dict[Optimizer, int] = {}
        self.models.on_change = self._note_models

    def __enter__(self) -> "ScriptRun":
        with contextlib.ExitStack() as stack:
            self._emulation = stack.enter_context(self._computing(self.gpu))
            # A GPU's backward pass would run on a thread that our hooks ignore.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            self.watch = diagnosis.Watch(self._options)
            stack.callback(self.watch.stop)
            self.watch.begin_step(self.steps.first_step)
            self.tracer = ScriptTracer(self.watch, self.models.view, self.steps, self.setup)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnemulatedOpWarning)  # The verdict names them.
            self._stack.close()

    def observe(self, changes: Sequence[Change] = ()) -> None:
        """Call it once the listeners are in place."""
        listeners = [
            self,
            SetupListener(self.setup, self.models.view),
            *self.first_listeners,
            self.tracer,
            self.tracer.penalty,
            *self.last_listeners,
        ]
        for change in (*changes, Observer(listeners, self.steps, self.models.view)):
            self._stack.enter_context(change)

    def finish(self, is_cut_short: bool) -> None:
        """Nothing is watched from now on."""
        if not self.steps.is_ending:
            self._end_last_step(is_cut_short)
        self.watch.stop()

    @property
    def is_on_gpu(self) -> bool:
        if self.setup.called_backward:
            return self._trains_on_gpu
        if self.gpu.emulated:
            return placement.has_computed_on_gpu()
        return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]

    @property
    def has_arithmetic(self) -> bool:
        """Without a model, that takes a matrix product, or a result that depends on a rounding."""
        if self.watch.multiply_adds():
            return True
        may_infer = self.is_on_gpu and not self.steps.optimizers
        return may_infer and self.watch.measured().output_error is not None

    @property
    def unemulated_ops(self) -> list[str]:
        return self._emulation.unemulated_ops if self._emulation else []

    @property
    def has_narrow_weights(self) -> bool:
        return any(each.dtype in NARROW_NAMES for each in self.models.view.parameters().values())

    def trace(self, error: str | None) -> checks.Trace:
        trace = self.tracer.trace
        trace.error, trace.unemulated_ops = error, self.unemulated_ops
        return trace

    def state(self) -> dict[str, torch.Tensor]:
        return self.models.view.state(self._state_sizes)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        if self.steps.is_training:
            self._forget_earlier_training()
        self.models.note_optimizer(optimizer)

    def on_module(self, name: str) -> None:
        if not self.setup.called_model:
            self._note_models()  # By now any checkpoint is loaded.
            self.nonfinite_state = diagnosis.first_nonfinite_in(self.state(), self.watch)

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        """It cannot wait, since a trainer may end by moving its model to the CPU."""
        if not self._trains_on_gpu:
            trained = (x for x in self.models.view.parameters().values() if x.requires_grad)
            with without_modes():
                tensors = map(local_part, itertools.chain(losses, trained))
                self._trains_on_gpu = any(x.is_cuda or placement.is_on_gpu(x) for x in tensors)

    def on_update(self, update: Update) -> None:
        # An optimiser makes its state during its first step.
        if self._state_sizes.get(update.optimizer) != (size := len(update.optimizer.state)):
            self._state_sizes[update.optimizer] = size
            self.watch.name_tensors(self.state())

    def _forget_earlier_training(self) -> None:
        """A sweep builds one model after another, and has no room for them all."""
        if self.steps.updated:
            self.steps.end()
        optimizers = list(map(weakref.ref, self.steps.optimizers))
        for held in (self.steps.optimizers, self.setup.optimizers, self._state_sizes):
            held.clear()
        with self.models.held_weakly():
            gc.collect()
        self.steps.optimizers += filter(None, (each() for each in optimizers))

    def _note_models(self) -> None:
        for callback in self.on_models:
            callback()
        self.watch.name_tensors(self.state())

    def _end_last_step(self, is_cut_short: bool) -> None:
        """An evaluation after training is watched, and is no step."""
        steps = self.steps
        if steps.is_training:
            if steps.updated or (
                steps.has_gradients
                and (not (steps.optimizers and steps.count) or self.watch.has_updated_weights())
            ):
                steps.end()
        elif is_cut_short and steps.optimizers and steps.count == 0:
            pass  # It failed in the forward pass of its first step.
        elif steps.has_begun or (
            not steps.count and (self.has_arithmetic or self.watch.first_fault())
        ):
            steps.end()
