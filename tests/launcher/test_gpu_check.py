"""ci/gpu_check's own logic, with stand-ins for the build tools and the program."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = """echo "$*" >>"$CALLS"
case $* in
  list*) echo some/cell ;;
  "calibrate --save"*) echo rows >"$3" ;;
  accept*) mkdir candidate_goldens ;;
esac
[[ -z ${STOPS:-} || $* != $STOPS ]] || kill "$PPID"
[[ $* != ${FAILS:-} ]]
"""


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.checkout = folder / "a checkout"
        shutil.copytree(ROOT / "ci", self.checkout / "ci")
        self.script("tools/cmake", 'echo "cmake $*" >>"$CALLS"')
        self.script("tools/ninja", "[[ ${FAILS:-} != ninja ]]")
        self.script("tools/nvidia-smi", "[[ ${FAILS:-} != nvidia-smi ]]")
        self.script("tools/nvcc", "true")
        self.script("tools/c++", "true")
        self.script("a checkout/build-gpu-check/bin/amp_regress", PROGRAM)
        for module in ("dot_products", "cudnn_convolution"):
            self.script(f"a checkout/build-gpu-check/bin/libamp_regress_{module}.so", "")
        for file in ("lib/libtorch_cpu.so", "lib/libtorch_cuda.so", "include/ATen/ATen.h"):
            self.script(f"torch/{file}", "")
        (self.checkout / "gathered").mkdir()

    def script(self, name, text):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/usr/bin/env bash\n{text}\n")
        file.chmod(0o755)

    def __call__(self, *arguments, status=0, **variables):
        env = {"PATH": f"{self.folder}/tools:{os.environ['PATH']}", "CALLS": self.folder / "calls"}
        command = [self.checkout / "ci/gpu_check", "--torch", "torch", *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=env | variables, capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        return result

    def calls(self):
        return (self.folder / "calls").read_text()

    def packed(self, name="steps.txt", archive="gpu_check.tar.gz"):
        with tarfile.open(self.folder / archive) as files:
            return files.extractfile(f"gpu_check/{name}").read().decode()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_every_check_insists_on_the_gpu_and_lands_in_the_archive(node):
    node("--device", "cuda:1", "--out", "my results.tar.gz")
    assert node.packed(archive="my results.tar.gz").count("passed") == 9
    assert node.packed("capture.txt", "my results.tar.gz") == "rows\n"
    assert "\n--all --device cuda:1 --out results\n" in node.calls()
    assert "--emulate" not in node.calls()


def test_a_failed_check_stops_no_other(node):
    (node.checkout / "build-gpu-check/bin/libamp_regress_cudnn_convolution.so").unlink()
    node(status=1, FAILS="calibrate --against*")
    assert "modules      FAILED" in node.packed()
    assert "calibration  FAILED" in node.packed()
    assert "recheck      passed" in node.packed()


def test_a_failed_build_or_a_signal_still_leaves_an_archive(node):
    node(status=2, FAILS="ninja")
    assert node.packed().startswith("build        FAILED")
    node(status=130, STOPS="accept*")
    assert "cells        passed" in node.packed()
    assert "stopped" in node.packed()


def test_a_rehearsal_says_so_and_asks_for_no_gpu(node):
    node("--rehearse", FAILS="nvidia-smi")
    assert "every result is emulated" in node.packed()
    assert "capture      skipped" in node.packed()
    assert "--device" not in node.calls()


def test_a_node_that_cannot_do_it_is_told_before_the_build(node):
    assert "no usable GPU" in node(status=2, FAILS="nvidia-smi").stderr
    assert "cannot write" in node("--out", "missing/a.tar.gz", status=2).stderr
    assert "--device takes" in node("--device", "cpu", status=2).stderr
    (node.folder / "torch/lib/libtorch_cuda.so").unlink()
    assert "a CPU build" in node(status=2).stderr
    (node.checkout / "gathered").rmdir()
    assert "--gather" in node(status=2).stderr
    assert not (node.folder / "calls").exists()
    node("--gather")
    assert "DownloadSources.cmake" in node.calls()
