"""What is known of the code to be patched, from its first run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from amp_regress._observe.training_setup import TrainingSetup


@dataclass(frozen=True)
class Program:
    precision: str
    setup: TrainingSetup
    has_narrow_weights: bool
    words: tuple[str, ...] | None = None
    """The command's. A step function has none, and can only take new bodies for its functions."""
    files: Sequence[str] = ()
    """The user's own, among those that a command has imported."""
    models: Mapping[str, tuple[str, int, str]] = field(default_factory=dict)
    """By name: a file and a line that lead to its first call, and what it is called there."""
    trained_models: Sequence[str] = ()
    loss_scale: float | None = None
    """A fixed one."""
    is_as_written: bool = True
    """Otherwise each run has another precision than its text asks for."""
    widening_lines: Callable[[], Sequence[str]] = tuple
    """Each takes some of the 16-bit state around a step function to fp32."""
