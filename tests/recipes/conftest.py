"""Real training commands, with the newest libraries, which `ci/nightly recipes` installs."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).resolve().parents[2]
# The data and the models are local, so no library has a reason to go online.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}
os.environ.update(OFFLINE)


def files_in(folder):
    return {
        path.relative_to(folder): (
            path.stat().st_mode,
            path.stat().st_mtime_ns,
            path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        for path in folder.rglob("*")
    }


class Recipe:
    """A user's folder, with a home folder beside it."""

    def __init__(self, place, build):
        self.folder, self.home, self._out = place / "project", place / "home", place / "out"
        self.folder.mkdir()
        self.home.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "XDG_"))}
        self.environment = inherited | {
            "AMP_REGRESS_BUILD": str(build.resolve()),
            "HF_HOME": str(self.home / ".cache/huggingface"),
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "python"),
        }

    def add_script(self, name):
        shutil.copy(Path(__file__).with_name("scripts") / name, self.folder)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def check(self, line):
        """Runs `amp_regress check LINE`, which has to leave the folder as it was."""
        before = files_in(self.folder)
        words = ["check", "--emulate", "a100", "--out", self._out, *shlex.split(line)]
        done = subprocess.run(
            [sys.executable, "-m", "amp_regress", *words],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=1800,
            check=False,
        )
        print(done.stdout[-4000:], done.stderr[-8000:])
        assert files_in(self.folder) == before
        answer = json.loads((self._out / "explain.json").read_text())
        assert answer["status"] == done.returncode
        return SimpleNamespace(**answer, stdout=done.stdout, stderr=done.stderr)

    def check_healthy(self, line, steps):
        verdict = self.check(line)
        assert (verdict.status, verdict.outcome, verdict.steps) == (0, "healthy", steps)
        return verdict


@pytest.fixture
def recipe(tmp_path, build):
    return Recipe(tmp_path, build)
