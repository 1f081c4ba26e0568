"""How an installed package chooses its layer, or builds one.

The compiler is real. The layer's sources and PyTorch are a few lines each, so that a build takes a
moment; ci/nightly's python_package does the same with the real ones.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
UNITS = {
    "library": "namespace amp_regress { int release() { return RELEASE; } }",
    "extension": "",
    "program": "namespace amp_regress { int release(); }\n"
    'int main() { __builtin_printf("built for %d", amp_regress::release()); }',
}


def write(file, text, executable=False):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    if executable:
        file.chmod(0o755)


@pytest.fixture(scope="module")
def compiler(build):
    return re.search(r"CMAKE_CXX_COMPILER:\w+=(.*)", (build / "CMakeCache.txt").read_text())[1]


class Installation:
    def __init__(self, folder, compiler):
        self.folder, self.compiler = folder, compiler
        self.package = folder / "python/amp_regress"
        self.source = self.package / "source"
        self.cache = folder / "cache/layers"

        core = self.package / "lib/libamp_regress_core.so"
        core.parent.mkdir(parents=True)
        subprocess.run([compiler, "-shared", "-xc++", os.devnull, "-o", core], check=True)
        (folder / "torch/lib").mkdir(parents=True)
        for name in ("c10", "torch", "torch_cpu", "torch_python"):
            shutil.copy(core, folder / f"torch/lib/lib{name}.so")
        write(folder / "torch/__init__.py", "raise SystemExit('loaded')")
        self.install_torch("2.99.0")

        write(self.package / "layers/2.12.0/bin/amp_regress", "#!/bin/sh\nprintf shipped", True)
        write(self.source / "units/precompiled.h", "#include <ATen/ATen.h>\n")
        for name, text in UNITS.items():
            write(self.source / f"units/{name}.cpp", text)
        shutil.copy(ROOT / "packaging/exports.map", self.source)
        self.write_recipe(digest="first")

    def install_torch(self, version):
        write(self.folder / "torch/version.py", f"__version__ = {version!r}")
        write(self.folder / "torch/include/ATen/ATen.h", f"#define RELEASE {version.split('.')[1]}")

    def write_recipe(self, digest):
        units = [{"name": each, "output": each, "flags": [], "precompiled": True} for each in UNITS]
        recipe = {"digest": digest, "flags": ["-fPIC"], "units": units}
        write(self.source / "recipe.json", json.dumps(recipe))

    def start(self, **variables):
        usual = {
            "AMP_REGRESS_BUILD": str(self.folder),
            "AMP_REGRESS_CACHE": str(self.cache.parent),
            "CXX": self.compiler,
            "PYTHONPATH": f"{self.folder}:{ROOT / 'python'}",
            "TMPDIR": str(self.folder),
        }
        return subprocess.Popen(
            [sys.executable, "-B", "-c", "from amp_regress._command import main; main()"],
            env=os.environ | usual | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, **variables):
        return self.start(**variables).communicate()

    def refusal(self, **variables):
        process = self.start(**variables)
        _, error = process.communicate()
        assert process.returncode == 2
        assert "Traceback" not in error
        assert not [path for path in self.cache.glob("*") if path.is_dir()]
        return error


@pytest.fixture
def installed(tmp_path, compiler):
    return Installation(tmp_path / "a folder", compiler)


@pytest.mark.parametrize("version", ["2.12.0", "2.12.0+cpu", "2.12.0+cu130"])
def test_every_build_of_a_known_release_takes_its_layer_with_no_compiler(installed, version):
    installed.install_torch(version)
    assert installed.run(CXX="none") == ("shipped", "")


@pytest.mark.parametrize("version", ["2.12.1", "2.12.0a0+git1234", "2.12.0.dev20260101+cpu"])
def test_a_patch_release_or_a_nightly_does_not(installed, version):
    installed.install_torch(version)
    assert f"no layer for PyTorch {version}" in installed.refusal(CXX="none")


def test_processes_that_start_together_build_once_and_later_ones_need_no_compiler(installed):
    results = [process.communicate() for process in [installed.start() for _ in range(3)]]
    assert [output for output, _ in results] == ["built for 99"] * 3
    messages = "".join(error for _, error in results)
    assert messages.count("building its layer for PyTorch 2.99.0") == 1
    assert messages.count("compiled 4 of 4 parts") == 1
    assert installed.run(CXX="none") == ("built for 99", "")


def test_an_upgrade_of_either_side_gets_a_new_layer(installed):
    assert installed.run()[0] == "built for 99"
    installed.install_torch("2.100.0")
    assert installed.run()[0] == "built for 100"
    installed.write_recipe(digest="second")
    assert "building its layer" in installed.run()[1]


def test_a_build_that_is_killed_while_it_links_leaves_nothing_in_the_way(installed, tmp_path):
    stalled = tmp_path / "stalled"
    script = f"""#!/bin/sh
case "$*" in *bin/amp_regress*) touch '{stalled}'; sleep 600;; esac
exec '{installed.compiler}' "$@"
"""
    write(tmp_path / "g++", script, executable=True)
    process = installed.start(CXX=str(tmp_path / "g++"))
    while not stalled.exists() and process.poll() is None:
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert installed.run()[0] == "built for 99"
    assert not list(installed.cache.glob("*.partial"))


def test_a_missing_compiler_is_named_with_the_releases_that_need_none(installed):
    error = installed.refusal(CXX="", PATH="")
    assert "needs GCC 12 or later, and PATH has no g++" in error
    assert "It needs no build with PyTorch 2.12.0." in error


def test_an_old_compiler_is_named(installed, tmp_path):
    write(tmp_path / "g++", "#!/bin/sh\necho '#define __GNUC__ 9'", executable=True)
    assert "g++ is GCC 9" in installed.refusal(CXX="", PATH=str(tmp_path))


def test_missing_headers_are_named(installed):
    (installed.folder / "torch/include/ATen/ATen.h").unlink()
    assert "torch/include/ATen/ATen.h is missing" in installed.refusal()


def test_a_release_that_the_sources_do_not_fit_shows_the_compilers_error(installed):
    write(installed.folder / "torch/include/ATen/ATen.h", "")
    assert re.search(r"library\.cpp:1:\d+: error: .RELEASE. was not declared", installed.refusal())


def test_a_cache_that_cannot_be_written_says_how_to_choose_another(installed):
    error = installed.refusal(AMP_REGRESS_CACHE=f"{os.devnull}/cache")
    assert "Not a directory" in error
    assert "AMP_REGRESS_CACHE names the folder" in error


def test_an_old_release_is_refused_without_a_build(installed):
    installed.install_torch("2.9.1+cu128")
    assert "needs PyTorch 2.10 or later, but 2.9.1+cu128 is installed" in installed.refusal()
