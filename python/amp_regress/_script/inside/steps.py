"""When a step ends, in a script whose loop we know nothing about."""

import inspect
import time
import traceback
from collections.abc import Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from amp_regress._observe.events import Call
from amp_regress._observe.source_lines import OWN_FOLDER
from amp_regress._observe.steps import Steps
from amp_regress._script.inside.models import Models
from amp_regress._torch.modes import is_tracing

# Nothing tells an evaluation ahead of training from inference, so a script gets this much more than
# --steps to begin its training. The seconds do not count once it has built an optimiser.
_MORE_FORWARD_PASSES, _MORE_SECONDS = 1000, 30


class ScriptSteps(Steps):
    """In training, a step ends once every optimiser has had its turn.

    Where one sits a step out, or there is none, it ends when the loop comes round: to a batch or a
    forward pass at a place where this step has had one. Without training, each forward pass is a
    step, and the count starts again if training follows.
    """

    needs = ("on_new_optimizer", "on_batch", "on_forward", "on_loss")

    def __init__(self, models: Models, limit: int | None, first_step: int = 0) -> None:
        super().__init__()
        self.first_step = first_step
        self.count = 0
        self.is_training = False
        self.has_begun = False
        """The step under way has had a forward pass, a backward pass or an update."""
        self.has_gradients = False
        self.is_ending = False
        """The step is counted already, and the listeners are being told."""
        self.on_restart: Callable[[], None] = lambda: None
        self.was_given_up: Callable[[], bool] = lambda: False
        """Whether the loop has dropped the step under way over a non-finite value."""
        self.has_updated_weights: Callable[[], bool] = lambda: False
        self.training_follows: bool | None = None
        """A rerun knows it from the first run."""
        self.was_stopped_waiting = False
        """The limit has ended the forward passes, and training might still have followed."""
        self._deadline: float | None = None
        self.limit = limit
        self.on_limit: Callable[[], None] = lambda: None
        self._models = models
        self._places: set[object] = set()
        self._has_graph = self._has_had_update = False

    @property
    def is_past_limit(self) -> bool:
        return self.limit is not None and self.count > self.limit

    def note_new_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)

    def passes_over(self, module: Module) -> bool:
        return is_tracing() or not self._models.note(module)

    def note_batch(self) -> None:
        if self.is_training:
            self._go_round()

    def note_forward(self, call: Call) -> None:
        if self.is_training:
            self._go_round()
        else:
            self._begin_inference()
        self._stop_at_limit()
        self.has_begun = True

    def note_backward(self) -> None:
        if self.has_gradients and self.was_given_up():
            self.end()
        self._begin_training()
        self.has_gradients = True

    def note_update(self, optimizer: Optimizer) -> None:
        if optimizer in self.updated and not self._is_complete:
            self.end()
        if optimizer not in self.optimizers:  # It was copied or unpickled.
            self.optimizers.append(optimizer)
        self._begin_training()
        self._has_had_update = True
        super().note_update(optimizer)

    def end_after_backward(self) -> None:
        """For a loop of bare tensors, in which nothing else marks a step."""
        if not self.optimizers and not self._models.roots:
            self.end()

    def end(self) -> None:
        self.count += 1
        self.is_ending = True
        self.on_end()
        self._is_complete = self.has_begun = self.has_gradients = self._has_graph = False
        self.is_ending = False
        self.updated.clear()
        self._places.clear()

    def _go_round(self) -> None:
        is_by_hand = self.has_gradients and (not self.optimizers or self.has_updated_weights())
        is_done = bool(self.updated) or is_by_hand
        if len(self.optimizers) == 1 and not is_done and self._has_had_update:
            if self.has_gradients and self.was_given_up():
                self.end()
            return
        if (place := _place()) in self._places and (is_done or self.was_given_up()):
            self.end()
        self._places.add(place)

    def _begin_inference(self) -> None:
        has_graph = torch.is_grad_enabled()
        may_train = self._has_graph and (bool(self.optimizers) or _place() not in self._places)
        if self.has_begun and not may_train:
            self.end()
        if has_graph and self.optimizers and self.count > 0:
            self._restart()
        if has_graph:
            self._has_graph = True
            self._places.add(_place())

    def _begin_training(self) -> None:
        if not self.is_training and self.count > 0:
            self._restart()
        self.is_training = True
        self._stop_at_limit()
        self.has_begun = True

    def _restart(self) -> None:
        self.count, self._deadline = 0, None
        self.on_restart()

    def _stop_at_limit(self) -> None:
        """Ahead of the next step, so that the script finishes the last one, and logs it."""
        if self.limit is None or self.count < self.limit:
            return
        if self.is_training or self.training_follows is False:
            self.on_limit()
        elif self.training_follows is None:
            self._deadline = self._deadline or time.monotonic() + _MORE_SECONDS
            is_late = time.monotonic() > self._deadline and not self.optimizers
            if is_late or self.count >= self.limit + _MORE_FORWARD_PASSES:
                self.was_stopped_waiting = True
                self.on_limit()


def _place() -> object:
    """The calls that led here, each to the instruction: one line may hold several."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    theirs = (frame for frame in frames if not frame.f_code.co_filename.startswith(OWN_FOLDER))
    return tuple((id(frame.f_code), frame.f_lasti) for frame in theirs)
