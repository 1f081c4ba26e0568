"""Traces a script's steps for `diff`."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._core import comparing
from amp_regress._observe.events import Call, Update
from amp_regress._observe.model import device_of, parameters_of
from amp_regress._observe.trace_feed import OutputFeed, note_state, tensors_in, whole
from amp_regress._recording.random_state import random_state
from amp_regress._script.inside.run import ScriptRun
from amp_regress._script.inside.surroundings import surroundings
from amp_regress._torch.modules import unwrapped
from amp_regress._torch.scalers import scale_left_to, steps_towards_growth
from amp_regress._torch.tensors import is_plain_tensor, unobserved, without_modes

_GENERATORS = {"torch": "PyTorch's CPU", "cuda": "the GPU's"}
_ONE_ROUNDING_IN_8_BITS = 1 / 16


class ScriptOpTracer(OutputFeed):
    """It listens after the run's own tracer. `append` gets the bytes of the trace, in order."""

    def __init__(self, run: ScriptRun, append: Callable[[bytes], None]) -> None:
        super().__init__(comparing.RunTracer(run.watch))
        self._run, self._append = run, append
        self._has_steps = self._is_forked = False
        self._begin_step()

    def _begin_step(self) -> None:
        self.depth = 0
        self._trained: dict[str, torch.Tensor] = {}
        self._has_state = self._has_final_state = self._has_scale = False
        self._state_rounding = 0.0

    def note_fork(self) -> None:
        """The child gets a file of its own, if it computes."""
        self._is_forked = True

    def close(self) -> None:
        self._append(self.tracer.describe_run(surroundings(self._run)))

    def on_forward(self, call: Call) -> None:
        is_evaluation = not torch.is_grad_enabled()
        self._note_state(is_final=not is_evaluation)
        name = self._run.models.view.name_of(unwrapped(call.module)) or ""
        with without_modes():
            inputs = [*tensors_in(call.args), *tensors_in(call.kwargs)]
            self.tracer.note_inputs(name, [x for x in inputs if x[1].dim() > 0], is_evaluation)

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        self._note_state(is_final=True)
        if not self._has_scale and isinstance(scaler, GradScaler):
            self.tracer.note_fact("growth tracker", steps_towards_growth(scaler))

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        self._note_state(is_final=True)
        if not self._has_scale:
            self.tracer.note_fact("loss scale", self._run.tracer.scale)
        self._has_scale = True
        self.tracer.note_losses(losses, self._run.tracer.scale)

    def after_backward(self) -> None:
        self.tracer.end_backward()
        if not self._run.steps.optimizers:  # The loop updates its weights by hand.
            settings = dict.fromkeys(map(id, self._trained.values()), "")
            self.tracer.note_update("", self._gradients(settings), [], self._run.tracer.scale)

    def on_update(self, update: Update) -> None:
        self._note_state(is_final=True)
        optimizer = update.optimizer
        settings: dict[int, str] = {}
        with unobserved():
            for group in optimizer.param_groups:
                settings |= dict.fromkeys(map(id, group["params"]), _settings_in(group))
        self.tracer.note_update(
            type(optimizer).__name__,
            self._gradients(settings),
            self._state_of(optimizer),
            scale_left_to(optimizer),
        )

    def after_update(self, update: Update) -> None:
        with without_modes():
            dtypes = {x.dtype for _, x in _entries_of(update.optimizer) if x.dim() > 0}
        for dtype in dtypes:
            is_float = dtype.is_floating_point
            own = torch.finfo(dtype).eps / 2 if is_float else _ONE_ROUNDING_IN_8_BITS
            self._state_rounding = max(self._state_rounding, own)

    def on_step_end(self) -> None:
        trace, trains = self._run.tracer.trace, self._run.steps.is_training
        row = trace[-1] if trains and len(trace) else None
        self.tracer.note_fact("state rounding", self._state_rounding)
        with without_modes():
            trained = whole(self._trained.items())
        figures = (row.skipped, row.loss, row.grad_norm) if row else (False, 0, 0)
        self._append(self.tracer.end_step(trained, trains, *figures))
        if not self._has_steps:  # The process may be killed before its end.
            self.close()
        self._has_steps = True
        self._begin_step()

    def _note_state(self, is_final: bool) -> None:
        """An evaluation may come first, with other weights swapped in."""
        if self._has_final_state or (self._has_state and not is_final):
            return
        if self._is_forked:
            del self.tracer  # It unhooks the watch as it goes.
            self.tracer = comparing.RunTracer(self._run.watch)
            self._has_steps = self._is_forked = False
        self._has_state, self._has_final_state = True, is_final
        models = self._run.models
        with without_modes():
            parameters: dict[str, torch.Tensor] = dict(models.view.parameters())
            known = set(map(id, parameters.values()))
            held = (x for each in self._run.steps.optimizers for x in parameters_of(each))
            loose = (x for x in held if id(x) not in known)
            root = next(iter(models.roots), "model")
            parameters |= {f"{root}.parameter_{number}": x for number, x in enumerate(loose)}
            self._trained = {name: x for name, x in parameters.items() if x.requires_grad}
            note_state(self.tracer, models.view, self._trained)
            device = next(map(device_of, models.roots.values()), torch.device("cpu"))
        for name, digest in _generators(device):
            self.tracer.note_fact(f"{name} generator", digest)

    def _gradients(self, settings: Mapping[int, str]) -> list[tuple[str, torch.Tensor, str]]:
        with unobserved():
            found = ((name, x.grad) for name, x in self._trained.items() if id(x) in settings)
            dense = (
                (name, x.to_dense() if x.is_sparse else x) for name, x in found if x is not None
            )
            return [(name, x, settings[id(self._trained[name])]) for name, x in whole(dense)]

    def _state_of(self, optimizer: Optimizer) -> list[tuple[str, torch.Tensor]]:
        with without_modes():
            return whole(_entries_of(optimizer))


def _entries_of(optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for parameter in parameters_of(optimizer):
        entries = optimizer.state.get(parameter, {})
        for key, value in entries.items() if isinstance(entries, Mapping) else ():
            if is_plain_tensor(value):
                yield str(key), value


def _settings_in(group: Mapping[str, Any]) -> str:
    """As the core reads them: "lr=0.003, beta1=0.9"."""
    given = betas if isinstance(betas := group.get("betas"), tuple | list) else ()
    numbered = {f"beta{number}": x for number, x in enumerate(given, 1)}
    return ", ".join(
        f"{key}={float(value):.9g}"
        for key, value in {**group, **numbered}.items()
        if isinstance(value, int | float | np.number)
        or (isinstance(value, torch.Tensor) and value.numel() == 1)
    )


def _generators(device: torch.device) -> Iterator[tuple[str, int]]:
    with unobserved():
        state = random_state(device)
        for key in ("torch", "cuda"):
            if key in state:
                yield _GENERATORS[key], zlib.crc32(state[key].numpy().tobytes())
    yield "Python's", zlib.crc32(np.array(state["python"][1], np.uint32).tobytes())
    numpy = state["numpy"]["state"]
    yield "NumPy's", zlib.crc32(b"".join(np.asarray(x).tobytes() for x in numpy.values()))
