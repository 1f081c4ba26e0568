import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from random_file_operations import snapshot

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
os.environ["AMP_REGRESS_BUILD"] = os.path.realpath(
    os.environ.get("AMP_REGRESS_BUILD", ROOT / "build")
)

PRELUDE = """
import json, os, shutil, socket, subprocess, sys
from pathlib import Path
from amp_regress._script.sandbox import join
join()
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Keeps the tests from the real caches, and from any proxy."""
    for name in list(os.environ):
        if name.startswith(("HF_", "XDG_", "TORCH", "TRITON")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def project(tmp_path, monkeypatch, home):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{Path(__file__).parent}")
    folder = tmp_path / "project"
    (folder / "out").mkdir(parents=True)
    (folder / "out/log.txt").write_text("first\n")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def new_sandbox(project, tmp_path):
    from amp_regress._script.sandbox import Sandbox

    made = []

    def make(**options):
        made.append(Sandbox(tmp_path / f"check/{len(made)}", tmp_path / "check/shared", **options))
        return made[-1]

    yield make
    for each in reversed(made):
        each.remove()


@pytest.fixture
def sandbox(new_sandbox):
    return new_sandbox()


@pytest.fixture
def run(sandbox, project):
    """Runs code in a sandbox, checks that the project is untouched, and returns the output."""

    def run(code, inside=sandbox, *, before=""):
        program = "\n".join([PRELUDE, textwrap.dedent(before), textwrap.dedent(code)])
        environment = os.environ | inside.environment()
        untouched = snapshot(project, with_times=True)
        child = subprocess.run(
            [sys.executable, "-c", program],
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert child.returncode == 0, child.stderr
        assert inside.writes or snapshot(project, with_times=True) == untouched
        run.stderr = child.stderr
        return child.stdout.splitlines()

    return run


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server
