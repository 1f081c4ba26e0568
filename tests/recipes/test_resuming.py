"""`diff` aligns a resumed run of Trainer, Lightning or timm, and names what did not come back."""

import json
import subprocess
import sys

import pytest

# Trainer's checkpoint has everything. Lightning's has no generator, which its dropout needs.
LOST = {
    "trainer": {
        "resumed": [],
        "weights_only": [
            "the scaler",
            "the optimiser state",
            "the random generators",
            "the place in the data",
            "the schedule",
        ],
    },
    "lightning": {"resumed": ["the random generators"]},
    "timm": {"resumed": [], "weights_only": ["the scaler", "the optimiser state"]},
}


@pytest.mark.parametrize("framework", LOST)
def test_what_its_checkpoint_brings_back(recipe, framework):
    def call(*words):
        program = [sys.executable, "-m", "amp_regress"]
        return subprocess.run([*program, *words], cwd=recipe.folder, env=recipe.environment)

    recipe.add_script("resumable.py")
    check = ["python", "--emulate", "a100", "--trace-ops", "--out"]
    assert call(*check, "a", "--write", "resumable.py", framework, "whole").returncode == 0
    for way, lost in LOST[framework].items():
        assert call(*check, way, "resumable.py", framework, way).returncode == 0
        assert call("diff", "a", way, "--out", "diff").returncode == bool(lost)
        answer = json.loads((recipe.folder / "diff/diff.json").read_text())
        assert answer["resumed"] == {"run": "b", "step": 3, "not_restored": lost}
