import json
import os
import re
import subprocess
import sys
from pathlib import Path

from amp_regress import Recording

EXAMPLE = Path(__file__).parents[3] / "examples/recorder/walk_through.py"


def test_a_resumed_run_fails_late_is_explained_and_the_suggested_fix_cures_it(tmp_path):
    folder = tmp_path / "example"
    # A checkout has no entry point for the plugin.
    plugin = {"PYTEST_PLUGINS": "amp_regress.pytest_plugin", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(
        [sys.executable, EXAMPLE, folder],
        env=os.environ | plugin | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (recording,) = map(Recording, (folder / "recordings").iterdir())
    assert recording.step > 200
    assert [step["step"] for step in recording.trace] == list(range(150, recording.step + 1))

    answer = json.loads((folder / "explain.json").read_text())
    fault = answer["first_fault"]
    assert (fault["step"], fault["module"], fault["op"]) == (
        recording.step,
        "variance",
        "aten::mul",
    )
    assert (answer["reproduced"], answer["cause"]) == (True, "result_too_large")
    assert "deviation = deviation.float()" in (folder / "delivery.py").read_text()
    assert re.findall(r"^1 (failed|passed) in", result.stdout, re.MULTILINE) == ["failed", "passed"]
    assert re.search(r"^step 950: loss \d", result.stdout, re.MULTILINE)
