"""The host's side of a run on real GPUs, against stand-ins. No GPU is used."""

import json
import re
import socket
from collections import Counter

import pytest

from program.stand_ins import GTX1660, H100, T4, driver, jobs, machine

CELL = "small/cuda_h100/fp16/none/off"
FIRST_UUID = "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f"
SECOND_UUID = "GPU-10111213-1415-1617-1819-1a1b1c1d1e1f"


def table(output):
    return [re.split(r"  +", line) for line in output.splitlines()]


def test_devices_lists_real_and_emulated_gpus(amp, build):
    rows = table(amp("devices", env=machine(build, GTX1660, "8.6 NVIDIA A10")).stdout)
    assert [row[:2] + row[3:] for row in rows[1:4]] == [
        ["cuda_gtx1660ti", "real, nearest gtx1660", "7.5", "none", "bf16", "--device cuda:0"],
        [
            "cuda_a10",
            "real, nearest a100",
            "8.6",
            "fp16, bf16, tf32",
            "fp16, bf16",
            "--device cuda:1",
        ],
        ["emu_a100", "emulated", "8.0", "fp16, bf16, tf32", "fp16, bf16", "--emulate a100"],
    ]
    assert len(rows) == 1 + 2 + 7


def test_devices_says_when_there_is_no_gpu_and_fails_on_a_broken_one(amp, build):
    assert "no NVIDIA GPU" in amp("devices").stdout
    result = amp("devices", status=2, env=driver(build, H100) | {"STUB_DRIVER_STATUS": "803"})
    assert "emu_h100" in result.stdout
    assert "its driver answers with" in result.stderr


def test_each_model_gets_its_cells_and_cards_of_one_model_share_them(suite, build):
    env = machine(build, H100, T4, H100)
    suite("--filter 'small/*/off' --jobs 3 --out out", env=env)
    ran = jobs(suite)
    assert len({job["cell"] for job in ran}) == len(ran)
    cards = Counter((job["cell"].split("/")[1], job["cuda_index"]) for job in ran)
    assert cards == {("cuda_h100", 0): 2, ("cuda_h100", 2): 2, ("cuda_t4", 1): 3}
    assert len({(job["pid"], job["cuda_index"]) for job in ran}) == len({j["pid"] for j in ran})
    assert not any(cell["emulated"] for cell in suite.cells().values())

    assert "cuda_h100" not in suite("list --device cuda:1", env=env).stdout
    assert "the last GPU here is cuda:2" in suite("list --device cuda:3", 2, env).stderr


@pytest.mark.parametrize(
    ("options", "card"),
    [("--jobs 3", {"STUB_DRIVER_COMPUTE_MODE": "3"}), ("", {"STUB_DRIVER_GIB": "2"})],
)
def test_an_exclusive_or_small_card_gets_one_worker(suite, build, options, card):
    env = machine(build, H100) | card | {"NVIDIA_TF32_OVERRIDE": "0"}
    suite(f"--filter 'small/*/off' {options}", env=env)
    ran = jobs(suite)
    assert len({job["pid"] for job in ran}) == 1
    assert ran[0]["NVIDIA_TF32_OVERRIDE"] is None


def test_outcomes_decide_with_advice_until_its_own_golden_is_accepted(suite, build):
    suite("accept --filter small/emu_h100/fp16/none/off --emulate h100 --jobs 1")
    drifting = machine(build, H100, faults={CELL: ["drift"] * 9})
    cell = suite.cell(f"--filter {CELL} --jobs 1", env=drifting)
    assert cell["golden"] == "missing"
    assert cell["notes"] == [
        "advice, against the golden of emu_h100: loss off by up to 0.091, gradient norm off by up"
        " to 0; beyond its tolerance from step 0"
    ]

    suite(f"accept --filter {CELL} --jobs 1", env=machine(build, H100))
    cell = suite.cell(f"--filter {CELL} --jobs 1", env=machine(build, H100))
    assert (cell["golden"], cell["notes"]) == ("exact", [])
    jobs(suite)
    cell = suite.cell(f"--filter {CELL} --jobs 1", status=1, env=drifting)
    assert (cell["golden"], cell["reproducible"]) == ("mismatch", True)


@pytest.mark.parametrize(("faults", "label"), [(["ECC"], "flaky"), (["ECC"] * 2, "reproducible")])
def test_a_failed_cell_is_rerun_once_on_its_card_and_stays_red(suite, build, faults, label):
    env = machine(build, H100, H100, faults={CELL: faults})
    output = suite("--filter 'small/*/fp??/none/off' --jobs 2 --out out", 1, env).stdout
    cell = suite.cells()[CELL]
    assert (cell["status"], cell["reproducible"]) == ("fail", label == "reproducible")
    assert (cell["host"], cell["gpu_uuid"]) == (socket.gethostname(), SECOND_UUID)
    assert suite.cells()["small/cuda_h100/fp32/none/off"]["gpu_uuid"] == FIRST_UUID
    assert label in output
    assert SECOND_UUID in output
    first, second = (job for job in jobs(suite) if job["cell"] == CELL)
    assert first["cuda_index"] == second["cuda_index"] == 1
    assert first["pid"] != second["pid"]


def test_running_out_of_memory_fails_one_cell_even_if_it_is_the_control(suite, build):
    control = "small/cuda_h100/fp32/none/off"
    env = machine(build, H100, faults={control: ["CUDA out of memory. Tried to allocate 2 MiB"]})
    output = suite("--filter 'small/*/off' --jobs 1 --out out", 1, env).stdout
    assert "3 passed, 1 failed" in output
    assert suite.cells()[control]["reason"].startswith("cuda:0 ran out of memory")
    assert [job["cell"] for job in jobs(suite)].count(control) == 2


@pytest.mark.parametrize(
    ("card", "profile", "like"), [(GTX1660, "gtx1660", "fp16"), (H100, "h100", "fp32")]
)
def test_the_probe_says_which_sums_pytorch_behaves_like(amp, build, card, profile, like):
    env = machine(build, card, profile=profile)
    cell = amp.cell("--filter 'conv_overflow/*/fp16/none/off' --device cuda --jobs 1", env=env)
    _, fp16, fp32, own = cell["notes"]
    assert re.fullmatch(r"cuDNN with fp16 sums: of 16384 outputs, [1-9]\d+ are infinite.*", fp16)
    assert fp32.startswith("cuDNN with fp32 sums: all 16384 outputs are finite")
    assert own.startswith(f"PyTorch's own call behaves like {like} sums")


def test_a_probe_that_crashes_costs_only_its_lines(amp, build):
    env = machine(build, GTX1660, profile="gtx1660") | {"STAND_IN_CRASHES": "1"}
    cell = amp.cell("--filter 'conv_overflow/*/fp16/none/off' --device cuda --jobs 1", env=env)
    assert cell["notes"][-1].startswith("the probe failed: the worker exited")


@pytest.mark.parametrize("warns", [0, 1])
def test_a_golden_is_exact_only_if_pytorch_calls_its_kernels_deterministic(suite, build, warns):
    env = machine(build, H100) | {"FIXTURE_NONDETERMINISTIC": str(warns)}
    suite(f"accept --filter {CELL} --jobs 1", env=env)
    (golden,) = (suite.folder / "golden/small").iterdir()
    assert json.loads(golden.read_text())["repeats_exactly"] == (not warns)
