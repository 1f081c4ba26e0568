"""What a thread that computed tells the check, and what the check asks of it in a rerun."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from amp_regress._core import checks, diagnosis
from amp_regress._observe.line_values import LineValues
from amp_regress._observe.training_setup import TrainingSetup
from amp_regress._script.mailbox import Ending, Gap


class Stage(NamedTuple):
    """Tells apart the runs of a command that has several. The ranks of a job share theirs."""

    program: str
    is_main_thread: bool
    is_child: bool
    """Of multiprocessing."""
    turn: int
    """How many with the same other fields, and the same rank, had ended before it."""


def trace_name(pid: int, stage: Stage, rank: int) -> str:
    """What the name of a thread's file in the mailbox's `traces` begins with."""
    return f"{pid}_{stage.is_main_thread:d}_{stage.turn}_{rank}"


@dataclass(frozen=True)
class Request:
    stage: Stage
    """The one whose result counts. The rerun ends with it."""
    rank: int
    steps: int
    is_watched: bool
    """A fault ends it, even one that the trace does not show."""
    written: tuple[Any, ...]
    wanted: tuple[Any, ...]
    """Both as `Settings.packed` gives them."""
    setup: TrainingSetup
    """As the first run showed it, without its objects."""
    stepping_scalers: list[bool]
    """For each of the script's scalers, in order of use: whether it steps an optimiser."""
    is_training: bool
    notes_values: bool = False
    is_edited: bool = False
    """The source or the command makes the change, and nothing is intercepted."""
    threads: int | None = None


@dataclass(frozen=True)
class Result:
    """As much of a report as a rerun is judged by."""

    trial: diagnosis.Trial
    narrow_dtype: str | None = None
    """The 16-bit format that it turned out to use."""
    values: LineValues | None = None

    @staticmethod
    def without_steps(error: str | None) -> "Result":
        trace = checks.Trace()
        trace.error = error
        return Result(diagnosis.Trial(trace))

    @property
    def error(self) -> str | None:
        return self.trial.trace.error


@dataclass(frozen=True)
class Process:
    """What a rerun needs to know of the process around a thread."""

    python: str
    environment: dict[str, str]
    """As it began."""
    source_files: list[str]
    """The user's own."""
    slow_imports: list[str]
    threads: int
    peak_kib: int


@dataclass(frozen=True)
class Report:
    stage: Stage
    pid: int
    rank: int
    world_size: int
    time_ns: int
    is_final: bool
    """Otherwise the thread went on, and a later report is missing if it was killed."""
    reached_limit: bool
    """It trained for all the steps that were asked for."""
    result: Result
    evidence: diagnosis.Evidence
    ending: Ending | None
    written: tuple[Any, ...]
    setup: TrainingSetup
    stepping_scalers: list[bool]
    remedies: list[str]
    has_narrow_weights: bool
    is_training: bool
    is_on_gpu: bool
    first_step: int
    models: dict[str, tuple[str, int, str]]
    """As in `Program`."""
    trained_models: list[str]
    notes: list[str]
    gap: Gap | None
    recorded_failure: tuple[str, int] | None
    """In words, and the steps up to it."""
    spike_recurs: bool | None
    replay_obstacle: str | None
    process: Process | None
    """Only in the final report of a first run."""
