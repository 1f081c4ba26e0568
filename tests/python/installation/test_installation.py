"""Importing the package, and its command, where PyTorch does and does not fit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
COMMAND = "from amp_regress._command import main; main()"


def python(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture
def other_torch(tmp_path):
    """The variables under which another release is found first. Loading it is an error."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('loaded')")
    (tmp_path / "torch/version.py").write_text("__version__ = '2.9.1+cu128'")
    return {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}


def test_another_pytorch_is_refused_before_anything_is_loaded(other_torch):
    last_line = python("import amp_regress", **other_torch).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: amp_regress was built for PyTorch 2.")
    assert "2.9.1+cu128 is installed" in last_line
    assert "Install amp_regress with pip" in last_line


def test_the_command_refuses_it_too(other_torch):
    result = python(COMMAND, "--all", **other_torch)
    assert result.returncode == 2
    assert result.stderr.startswith("amp_regress: amp_regress was built for PyTorch")


def test_a_package_that_is_not_built_says_so(tmp_path):
    result = python("import amp_regress", AMP_REGRESS_BUILD=str(tmp_path))
    assert "ImportError: amp_regress is not built" in result.stderr


def test_an_installed_program_finds_its_goldens_from_any_folder(build, tmp_path):
    package = tmp_path / "python/amp_regress"
    goldens = package / "share/amp_regress/golden"
    goldens.mkdir(parents=True)
    (package / "bin").mkdir()
    shutil.copy(build / "bin/amp_regress", package / "bin")
    shutil.copy(build / "python/amp_regress/built_for.txt", package)

    variables = {"AMP_REGRESS_BUILD": str(tmp_path)}
    selection = ["--filter", "double_loss_scaling/*/fp32/none/off", "--emulate", "a100"]
    assert python(COMMAND, *selection, **variables).returncode == 1
    shutil.copytree(ROOT / "golden/double_loss_scaling", goldens / "double_loss_scaling")
    assert python(COMMAND, *selection, **variables).returncode == 0


def test_every_public_name_loads_by_itself():
    import amp_regress

    assert python("from amp_regress import Fault").returncode == 0
    assert all(getattr(amp_regress, name) for name in amp_regress.__all__)
    assert f"VERSION {amp_regress.__version__} " in (ROOT / "CMakeLists.txt").read_text()
    assert amp_regress.emulate("t4").gpu in set(amp_regress.emulated_gpus())
