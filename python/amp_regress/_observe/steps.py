"""When a step ends."""

from collections.abc import Callable, Sequence

from torch.nn import Module
from torch.optim import Optimizer

from amp_regress._observe.events import Call
from amp_regress._observe.model import ModelView


class Steps:
    """A step ends once each of `optimizers` has had its turn, and any scaler has been updated.

    The observer tells it what happens.
    """

    needs: tuple[str, ...] = ()
    """The events that it needs, besides those of the optimisers and scalers."""

    def __init__(self, optimizers: Sequence[Optimizer] = ()) -> None:
        self.optimizers = list(optimizers)
        self.updated: list[Optimizer] = []
        """Those that have had their turn in this step."""
        self.on_end: Callable[[], None] = lambda: None
        self._is_complete = False

    def note_new_optimizer(self, optimizer: Optimizer) -> None:
        pass

    def note_batch(self) -> None:
        pass

    def passes_over(self, module: Module) -> bool:
        """Whether the call of an outermost module is no forward pass, as that of a loss is not."""
        return False

    def note_forward(self, call: Call) -> None:
        pass

    def note_module(self) -> None:
        pass

    def note_backward(self) -> None:
        pass

    def note_update(self, optimizer: Optimizer) -> None:
        if self._is_complete:  # The last one raised, or its scaler was never updated.
            self.updated.clear()
        self.updated.append(optimizer)
        self._is_complete = self._is_last(optimizer)

    def end_if_complete(self) -> None:
        """Call after an optimiser that no scaler steps, and after a scaler's update."""
        if self._is_complete:
            self.end()

    def end(self) -> None:
        self._is_complete = False
        self.updated.clear()
        self.on_end()

    def _is_last(self, optimizer: Optimizer) -> bool:
        return all(each in self.updated for each in self.optimizers)


class ModelSteps(Steps):
    """For a loop whose optimisers are unknown: a forward pass, and then an update of the model."""

    needs = ("on_module",)

    def __init__(self, view: ModelView) -> None:
        super().__init__()
        self._view = view
        self._ran_forward = False

    def note_module(self) -> None:
        self._ran_forward = True

    def end(self) -> None:
        self._ran_forward = False
        super().end()

    def _is_last(self, optimizer: Optimizer) -> bool:
        # A second optimiser or scaler of the same step ends nothing.
        is_for_model = self._is_complete or self._view.is_trained_by(optimizer)
        return self._ran_forward and is_for_model


class FunctionSteps(Steps):
    """For a step function: its caller ends the step, after the call in which it updated."""

    def _is_last(self, optimizer: Optimizer) -> bool:
        return False
