import os
import re
import subprocess
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def test_the_ect_thread_fails_twice_with_a_fixed_scale_and_finishes_with_a_dynamic_one(amp):
    result = subprocess.run(
        [EXAMPLES / "replay_ect_thread.sh"],
        env=os.environ | {"AMP_REGRESS": str(amp.file)},
        capture_output=True,
        text=True,
        check=True,
    )
    endings = re.findall(r"^(\w+): (\d+) steps", result.stdout, re.MULTILINE)
    assert [outcome for outcome, _ in endings] == [
        "healthy",
        "nonfinite_loss",
        "nonfinite_loss",
        "healthy",
    ]
    saved, first, second, last = (int(steps) for _, steps in endings)
    assert 50 <= saved < first < second < last
    assert "the loss turned NaN at tick" in result.stdout
    assert "has no scaler state" in result.stderr
    assert "overrides --loss-scale" in result.stderr
