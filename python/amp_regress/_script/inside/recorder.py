"""`--record`: attaches the Recorder to the optimisers that a script builds."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from amp_regress._observe.events import Listener
from amp_regress._observe.source_lines import shown_path
from amp_regress._recording.files import write_folder
from amp_regress._recording.recorder import Recorder
from amp_regress._script.inside.run import ScriptRun


class ScriptRecorder(Listener):
    """With an `outbox`, the check moves each recording from there to the real folder."""

    def __init__(self, folder: Path, outbox: Path | None, run: ScriptRun) -> None:
        self._folder, self._outbox, self._run = folder, outbox, run
        self._recorder: Recorder | None = None
        self._saved: list[Path] = []
        self._obstacle: str | None = "the script built no optimiser"
        run.first_listeners.append(self)

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._saved += self._recorder.recordings
            self._recorder = None

    @property
    def notes(self) -> list[str]:
        if self._saved:
            return [f"replay it with --recording {shown_path(str(each))}" for each in self._saved]
        return [f"nothing could be recorded: {self._obstacle}."] if self._obstacle else []

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """It may bring another model, so a new Recorder takes over."""
        self.close()
        steps = self._run.steps
        try:
            self._recorder = Recorder(
                self._folder,
                self._run.models.trained_by(steps.optimizers),
                steps.optimizers,
                automatic=True,
                first_step=steps.count if steps.is_training else 0,
            )
            if self._outbox is not None:
                self._recorder._saver.write = self._write_to_outbox  # noqa: SLF001
            self._obstacle = None
        except ValueError as error:
            self._obstacle = str(error)

    def _write_to_outbox(self, parent: Path, name: str, content: Mapping[str, Any]) -> Path:
        assert self._outbox is not None
        assert self._recorder is not None
        paths = (parent / (name if n == 1 else f"{name}.{n}") for n in itertools.count(1))
        taken = self._saved + self._recorder.recordings
        free = next(each for each in paths if not each.exists() and each not in taken)
        return parent / write_folder(self._outbox, free.name, content).name
