"""accept, and what a run makes of the goldens that it finds."""

import json

import pytest

# Without a scaler, so that no marginal overflow widens its tolerance.
CELL = "small/emu_a100/fp16/none/off"
DRIFT = {"FIXTURE_DRIFT": "1.02"}


@pytest.fixture
def golden(suite):
    assert f"new      {CELL}" in suite(f"accept --filter {CELL}").stdout
    return suite.folder / "golden/small/emu_a100.fp16.none.off.json"


def test_a_missing_golden_fails_and_running_never_writes_one(suite):
    assert suite.cell(f"--filter {CELL}", status=1)["golden"] == "missing"
    assert not (suite.folder / "golden").exists()


def test_gpus_with_the_same_arithmetic_share_a_golden(suite, golden):
    assert suite.cell("--filter 'small/*/fp16/none/off' --emulate ada")["golden"] == "exact"
    assert (
        suite.cell("--filter 'small/*/fp16/none/off' --emulate h100", status=1)["golden"]
        == "missing"
    )


def test_accept_leaves_an_unchanged_file_untouched_and_shows_what_changes(suite, golden):
    before = golden.stat()
    assert "0 new, 0 changed, 1 unchanged" in suite(f"accept --filter {CELL}").stdout
    assert (golden.stat().st_ino, golden.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert "loss at step 6 is" in suite(f"accept --filter {CELL}", env=DRIFT).stdout
    suite(f"--filter {CELL}", env=DRIFT)


def test_accept_refuses_an_unexpected_outcome(suite, golden):
    before = golden.read_bytes()
    output = suite(
        f"accept --filter {CELL}", status=1, env=DRIFT | {"FIXTURE_EXPECTS_NAN": "1"}
    ).stdout
    assert f"REFUSED  {CELL}" in output
    assert golden.read_bytes() == before


def test_a_mismatch_says_what_moved_and_its_advice_works(suite, golden):
    output = suite(f"--filter {CELL}", status=1, env=DRIFT).stdout
    for part in (
        "loss at step 6 is",
        "golden has",
        "moved most",
        "steps 0-5 match exactly",
        "environment is the same",
    ):
        assert part in output
    suite(output.split("if intended:  amp_regress ")[1].splitlines()[0], env=DRIFT)
    suite(f"--filter {CELL}", env=DRIFT)


def test_rounding_passes_only_the_tolerant_comparison_and_a_bug_passes_neither(suite, golden):
    rounding = {"FIXTURE_DRIFT": "1.000001"}
    assert suite.cell(f"--filter {CELL}", status=1, env=rounding)["golden"] == "mismatch"
    assert suite.cell(f"--filter {CELL} --tolerant", env=rounding)["golden"] == "within_tolerance"
    assert suite.cell(f"--filter {CELL} --rounding-variant 9")["golden"] == "within_tolerance"
    assert "tolerance" in suite.cell(f"--filter {CELL} --tolerant", status=1, env=DRIFT)["reason"]


def test_a_golden_from_other_settings_is_stale(suite, golden):
    reason = suite.cell(f"--filter {CELL}", status=1, env={"FIXTURE_LEARNING_RATE": "0.002"})[
        "reason"
    ]
    assert "stale" in reason
    assert "optimizer AdamW(lr=0.003" in reason


def test_crlf_and_a_bom_still_match(suite, golden):
    golden.write_bytes(b"\xef\xbb\xbf" + golden.read_bytes().replace(b"\n", b"\r\n"))
    assert suite.cell(f"--filter {CELL}")["golden"] == "exact"
    assert "1 unchanged" in suite(f"accept --filter {CELL}").stdout


def test_an_edited_golden_fails_even_where_the_edit_would_not_show(suite, golden):
    content = json.loads(golden.read_text())
    content["environment"]["libtorch"] = "2.9.0"
    golden.write_text(json.dumps(content))
    assert f"{golden.name}: altered" in suite.cell(f"--filter {CELL}", status=1)["reason"]
    assert "libtorch 2.9.0 -> " in suite.cell(f"--filter {CELL}", status=1, env=DRIFT)["reason"]


def test_a_truncated_golden_is_bad_input_and_accept_mends_it(suite, golden):
    whole = golden.read_bytes()
    golden.write_bytes(whole[:500])
    assert f"{golden.name}: truncated" in suite(f"--filter {CELL}", status=2).stderr
    suite(f"accept --filter {CELL}")
    assert golden.read_bytes() == whole


def test_a_newer_golden_is_never_overwritten(suite, golden):
    newer = golden.read_text().replace('"format_version": 1', '"format_version": 2')
    golden.write_text(newer)
    assert "version 2 is newer" in suite(f"--filter {CELL}", status=2).stderr
    suite(f"accept --filter {CELL}", status=1)
    assert golden.read_text() == newer


def test_goldens_of_no_cell_are_reported(suite, golden):
    for name in ("emu_a100.fp16.gone.off.json", "cuda_h100.fp16.none.off.json"):
        golden.with_name(name).write_text("{}")
    (warning,) = suite(f"--filter {CELL}").stderr.splitlines()
    assert "emu_a100.fp16.gone.off.json belongs to no cell" in warning


def test_the_committed_goldens_all_belong_to_a_cell(amp):
    assert amp("--filter 'kernel_matmul/emu_a100/fp32/*'").stderr == ""
