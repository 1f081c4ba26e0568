"""Saves steps as recordings in a run's folder, while that has room."""

import collections
import os
import re
from pathlib import Path
from typing import Any

import torch

from amp_regress._core import numerics_revision
from amp_regress._observe.model import ModelView
from amp_regress._recording.environment import backend_flags, gpu_facts
from amp_regress._recording.files import write_folder
from amp_regress._recording.meter import StepRecord
from amp_regress._recording.open_step import OpenStep
from amp_regress._recording.random_state import drew_on_device, random_state
from amp_regress._recording.ranks import Ranks
from amp_regress._recording.rewind import Rewind
from amp_regress._recording.trained import Trained
from amp_regress._recording.triggers import SAVED
from amp_regress._recording.values import as_is
from amp_regress._recording.warner import warn
from amp_regress._torch.tensors import unobserved


class Saver:
    def __init__(
        self, path: Path, trained: Trained, ranks: Ranks, most: int, trace_steps: int, rewind: int
    ) -> None:
        self._path, self._trained, self._ranks, self._most = path, trained, ranks, most
        self._suffix = f"_rank_{ranks.rank}" if ranks.count > 1 else ""
        self._trace: collections.deque[StepRecord] = collections.deque()
        self._trace_steps = trace_steps
        self.rewind = Rewind(trained, rewind)
        self.saved: list[Path] = []
        self.write = write_folder

    def check(self) -> None:
        """Better said now than at step 40,000."""
        existing = next(path for path in (self._path, *self._path.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            warn(f"no recording can be saved, since {existing} is not a writable folder")
        elif 0 < self._most <= self._count():
            warn(f"{self._path} already holds max_recordings={self._most} recordings")

    def require_room(self, may_take_last: bool) -> None:
        room = self._most - self._count()
        if room <= 0:
            raise ValueError(f"max_recordings={self._most} is reached")
        if room == 1 and not may_take_last:
            raise ValueError(f"the last of max_recordings={self._most} is kept for a failure")

    def add_to_trace(self, record: StepRecord) -> None:
        self._trace.append(record)
        while self._trace[0].step <= record.step - self._trace_steps:
            self._trace.popleft()
        if len(self._trace) > self._trace_steps * 16:  # A step that never ends.
            self._trace.popleft()

    def save(self, step: OpenStep, trigger: str, ranks: list[int], **details: object) -> Path:
        mark = "_saved" if trigger == SAVED else ""  # Such a name is not counted.
        name = f"step_{step.calls.number}{self._suffix}{mark}"
        cause = {"trigger": trigger, "failed_optimizer": None, "spike": None, **details}
        cause |= {"rank": self._ranks.rank, "world_size": self._ranks.count, "failed_ranks": ranks}
        with unobserved():
            self.saved.append(self.write(self._path, name, cause | self._content_of(step)))
        return self.saved[-1]

    def _content_of(self, step: OpenStep) -> dict[str, Any]:
        """All that a replay needs to come to `step`."""
        if step.flaw is not None:
            raise ValueError(step.flaw)
        start, originals, trained, rewind = step.start, step.originals, self._trained, self.rewind
        is_after_update, changed = False, []
        if rewind.leads_to(step):
            state = rewind.state
            steps = [*(calls for calls in rewind.steps if calls is not step.calls), step.calls]
        else:
            state, steps = trained.state(step, as_is), [step.calls]
            is_after_update = not all(map(originals.has, step.updated))
            parameters = ModelView(trained.model).parameters().items()
            kept = {name: each for name, each in parameters if originals.weight(each) is each}
            changed = start.snapshot.changed(kept)
        return {
            "step": step.calls.number,
            "batch_source": step.calls.source,
            "gpu": gpu_facts(start.device, start.emulation),
            "numerics_revision": numerics_revision,
            "environment": {"torch": str(torch.__version__), "backends": backend_flags()},
            "drew_random_numbers": drew_on_device(
                step.calls.batches[0].random_state, random_state(start.device)
            ),
            "is_after_update": is_after_update,
            "changed_ahead_of_update": [] if is_after_update else changed,
            "left_out": sorted({kind for c in steps for b in c.batches for kind in b.left_out}),
            "state": state,
            "steps": [calls.to_node(trained.optimizers) for calls in steps],
            "trace": [record.to_json() for record in self._trace],
        }

    def _count(self) -> int:
        pattern = re.compile(rf"step_\d+{self._suffix}(\.\d+)?")
        paths = {*self._path.glob("step_*"), *(self.saved if self.write != write_folder else ())}
        return sum(bool(pattern.fullmatch(path.name)) for path in paths)
