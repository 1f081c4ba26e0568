"""Each recording stays red until the model is fixed."""

from pathlib import Path

import pytest
from delivery import build, make_step

import amp_regress

RECORDINGS = sorted(Path(__file__).parent.glob("recordings/step_*"))


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.name)
def test_recorded_step(amp: amp_regress.Gate, recording: Path) -> None:
    model, optimizer, scaler = build()
    amp.check(model, make_step(model, optimizer, scaler), recording=recording)
