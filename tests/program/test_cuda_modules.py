"""The modules of cuda/ as nvcc built them."""

import re
import subprocess
import sys

import pytest

from program.stand_ins import H100, driver

MODULES = ["dot_products", "cudnn_convolution"]


def module(build, name):
    file = build / f"bin/libamp_regress_{name}.so"
    if not file.exists():
        pytest.skip(f"{file.name} was not built: it needs nvcc, and the probe cuDNN")
    return file


@pytest.mark.parametrize("name", MODULES)
def test_a_module_loads_without_libtorch(build, name):
    file = module(build, name)
    assert not re.search(
        r"^\s*lib(torch|c10)", subprocess.check_output(["ldd", file], text=True), re.M
    )
    script = f"import ctypes; ctypes.CDLL({str(file)!r}).amp_regress_{name}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_capture_is_built_for_every_profile_that_nvcc_knows(amp, build):
    code = module(build, "dot_products").read_bytes()
    nvcc = re.search(r"AMP_REGRESS_NVCC:FILEPATH=(.*)", (build / "CMakeCache.txt").read_text())[1]
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    profiles = {f"sm_{a}{b}" for a, b in re.findall(r"  (\d+)\.(\d)  ", amp("devices").stdout)}
    assert len(profiles) >= 6
    for architecture in profiles.intersection(known):
        assert f"-arch {architecture} ".encode() in code


def test_an_error_from_the_cuda_runtime_is_told(amp, build):
    module(build, "dot_products")
    result = amp("calibrate --save capture.txt", status=2, env=driver(build, H100))
    assert "on cuda:0, cudaSetDevice: " in result.stderr
    assert not (amp.folder / "capture.txt").exists()
