"""Which build of LibTorch a machine's GPUs get."""

import pytest


def libtorch_builds(machine):
    specs = [spec for call in machine.calls("micromamba") for spec in call]
    return [spec.split("=")[2] for spec in specs if spec.startswith("libtorch=")]


@pytest.mark.parametrize(
    ("gpus", "build", "override"),
    [
        ("9.0, 580.65.06", "cuda130_mkl*_303", "13.0"),
        ("12.0, 590.44", "cuda130_mkl*_303", "13.0"),
        ("7.5, 580.65.06", "cuda130_mkl*_303", "13.0"),
        ("8.0, 575.57.08", "cuda129_mkl*_303", "12.9"),
        ("7.0, 580.65.06", "cuda129_mkl*_303", "12.9"),
        ("9.0, 580.65.06\n6.1, 580.65.06\n8.0, 580.65.06", "cuda129_mkl*_303", "12.9"),
        ("8.0, 520.61.05", "cpu_mkl*_103", ""),
        ("3.7, 535.54.03", "cpu_mkl*_103", ""),
        ("No devices were found", "cpu_mkl*_103", ""),
    ],
)
def test_the_build_suits_the_oldest_card_and_the_driver(machine, gpus, build, override):
    machine.install("nvidia-smi", output=gpus)
    machine.run()
    assert libtorch_builds(machine) == [build]
    assert machine.recorded("cuda_override") == override


def test_a_repaired_driver_gets_a_cuda_build(machine):
    machine.install("nvidia-smi", output="9.0, 580.65.06")
    machine.make_fail("nvidia-smi")
    machine.run()
    machine.repair("nvidia-smi")
    machine.run()
    assert libtorch_builds(machine) == ["cpu_mkl*_103", "cuda130_mkl*_303"]


def test_the_gpu_is_asked_once_and_its_build_is_kept_without_it(machine):
    machine.install("nvidia-smi", output="9.0, 580.65.06")
    machine.run()
    machine.run()
    machine.uninstall("nvidia-smi")
    machine.run()
    assert len(machine.calls("nvidia-smi")) == 1
    assert libtorch_builds(machine) == ["cuda130_mkl*_303"]


def test_a_machine_without_a_gpu_can_ask_for_a_cuda_build(machine):
    machine.run(AMP_REGRESS_CUDA="12.9")
    assert libtorch_builds(machine) == ["cuda129_mkl*_303"]


def test_no_cuda_build_is_downloaded_beside_the_users_own_libtorch(machine):
    machine.install("nvidia-smi", output="9.0, 580.65.06")
    machine.run("--torch", machine.make_libtorch("libtorch"))
    assert libtorch_builds(machine) == ["cpu_mkl*_103"]
