"""What only a real GPU can show."""

import json
import os

import pytest

from program.test_cuda_modules import module


@pytest.fixture
def gpu(amp):
    """The environment that shows the machine's first GPU."""
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    listing, _ = amp.start("devices", env).communicate()
    if "cuda_" not in listing:
        pytest.skip("this machine has no NVIDIA GPU")
    return env


def test_the_emulator_matches_this_gpu(amp, build, gpu):
    module(build, "dot_products")
    amp("calibrate --save capture.txt", env=gpu)
    assert "\n0 of " in amp("calibrate --against capture.txt").stdout


def test_cudnn_overflows_with_fp16_sums_alone(amp, build, gpu):
    module(build, "cudnn_convolution")
    cell = amp.cell("--filter 'conv_overflow/*/fp16/none/off' --device cuda:0", env=gpu)
    assert any(note.startswith("cuDNN with fp16 sums: of 16384") for note in cell["notes"])
    assert any(note.startswith("cuDNN with fp32 sums: all 16384") for note in cell["notes"])


def test_this_gpus_kernels_are_within_bounds_and_its_settings_recorded(amp, gpu):
    amp("--filter 'kernel_*' --device cuda:0 --out out", env=gpu)
    (trace,) = (amp.folder / "out/traces/kernel_matmul").glob("*.tf32.*")
    settings = json.loads(trace.read_text())["settings"]
    assert (settings["tf32_products"], settings["cublas_workspace"]) == ("on", ":4096:8")
