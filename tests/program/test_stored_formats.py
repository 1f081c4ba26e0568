"""Files that a release wrote open in every later one. Never regenerate tests/formats."""

from pathlib import Path

import pytest

from program.runner import SMALL

# A version that only recordings have reached is opened by tests/python/recording.
VERSIONS = sorted(out.parent for out in (Path(__file__).parent.parent / "formats").glob("v*/out"))


@pytest.mark.parametrize("samples", VERSIONS, ids=lambda folder: folder.name)
def test_each_kind_of_file_opens(suite, samples):
    assert suite.cell(f"--filter {SMALL} --golden '{samples}/golden'")["golden"] != "mismatch"
    assert (
        suite.cell(f"run {SMALL} --resume '{samples}/checkpoint.safetensors'")["outcome"]
        == "healthy"
    )
    assert "0 of 2 rows differ" in suite(f"calibrate --against '{samples}/capture.txt'").stdout
    suite(f"run {SMALL} --steps 2 --seed 1 --trace-ops --out now")
    assert "first op: op 0 of step 0" in suite(f"diff '{samples}/out' now", status=1).stdout


@pytest.mark.parametrize("samples", VERSIONS, ids=lambda folder: folder.name)
def test_output_folders_can_be_reported(suite, samples):
    suite(f"report '{samples}/out'")
    suite(f"report '{samples}/measured' --out measured")
    (trace,) = suite.folder.glob("measured/traces/*/*.json")
    assert '"measure":"nan"' in trace.read_text()
    suite(f"report '{samples}/merged' --baseline '{samples}/out' --out out", status=1)
    assert [p["kind"] for p in suite.results()["problems"]] == ["missing_shard", "missing_device"]
    assert len(list(suite.folder.glob("out/references/*.json"))) == 2


def test_a_loops_checkpoint_is_not_taken_for_a_cells(suite):
    refused = suite(f"run {SMALL} --resume '{VERSIONS[0]}/loop_checkpoint.safetensors'", status=2)
    assert "from save_checkpoint, and not of a cell" in refused.stderr


def test_there_are_samples():
    assert VERSIONS
