"""report: GPUs, conflicts, the baseline and bad folders."""

import shutil

import pytest
from program.runner import SMALL

from report.folders import editing


def test_real_and_emulated_gpus_are_merged_and_counted_apart(reporter):
    closing = reporter("report v100 h100 --out out", status=1).stdout.splitlines()[-1]
    assert "5 passed, 1 failed, 1 skipped" in closing
    assert "3 real, 3 emulated" in closing
    assert "cuDNN 9.1.0, driver 580.1" in closing
    assert reporter.results()["problems"] == []


def test_a_required_device_must_have_run_a_cell(reporter):
    reporter("report sound v100 --require emu_a100,emu_v100")
    error = reporter("report --require cuda_a100 --require emu_a100 sound --out out", 1).stderr
    assert "cuda_a100 sent no results; there are results from emu_a100" in error
    reporter("report out", status=1)
    with editing(reporter.folder / "v100") as results:
        results["cells"] = [cell for cell in results["cells"] if cell["status"] == "skip"]
    reporter("report sound v100 --require emu_v100", status=1)


@pytest.mark.parametrize("folders", ["sound drifted", "drifted sound"])
def test_conflicting_results_fail_the_cell_and_name_both(reporter, folders):
    assert "conflicting results for 1 cell" in reporter(f"report {folders} --out out", 1).stderr
    cell = reporter.cells()[SMALL]
    assert cell["status"] == "fail"
    for folder in folders.split():
        assert reporter.cells(folder)[SMALL]["digest"] in cell["reason"]


def test_two_passes_with_other_bits_conflict(reporter):
    shutil.copytree(reporter.folder / "sound", reporter.folder / "other")
    with editing(reporter.folder / "other") as results:
        results["environment"]["libtorch"] = "9.9"
        results["cells"][0]["digest"] = "0" * 16
    assert "-> 9.9" in reporter("report sound other", status=1).stdout


def test_changes_since_the_baseline_come_first(reporter):
    changes = {c["id"]: c["change"] for c in reporter.results("after")["baseline"]["cells"]}
    assert changes == {
        "small/cuda_h100/fp16/none/off": "newly_failing",
        SMALL: "newly_failing",
        "small/emu_a100/fp16/none/off": "newly_failing",
        "small/emu_a100/fp16/none/static": "not_run",
        "small/cuda_h100/fp16/none/dynamic": "added",
        "small/cuda_h100/fp16/none/static": "added",
    }
    output = reporter("report before --baseline after").stdout
    assert output.startswith("since the baseline\n  environment: cudnn 9.1.0 -> none")
    assert "passing again: 2 cells" in output


def test_the_output_may_be_its_own_baseline(reporter):
    output = reporter("report sound v100 --baseline before --out before").stdout
    assert output.startswith("since the baseline\n  no cell changed")


def test_a_report_needs_only_the_folders(reporter):
    page = (reporter.folder / "drifted/report.html").read_text()
    results = reporter.results("drifted")
    shutil.rmtree(reporter.folder / "golden")
    (reporter.folder / "drifted/report.html").unlink()
    reporter("report drifted --out drifted", status=1)
    assert (reporter.folder / "drifted/report.html").read_text() == page
    assert reporter.results("drifted") == results


def test_absent_traces_cost_only_the_plots_but_damaged_ones_are_bad_input(reporter):
    trace = reporter.folder / "sound/traces/small/emu_a100.fp16.none.off.json"
    trace.write_text(trace.read_text()[:500])
    assert "none.off.json: truncated" in reporter("report sound", status=2).stderr
    shutil.rmtree(reporter.folder / "sound/traces")
    assert "lacks the traces of 3 cells" in reporter("report sound --out out").stderr
    for name, cell in reporter.cells("sound").items():
        assert reporter.cells()[name] == cell | {"golden_trace": None, "control_trace": None}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "nowhere/results.json: cannot read"),
        (".", "try ./*"),
        ("sound/results.json", "takes the folders"),
        ("sound --baseline nowhere", "nowhere/results.json: cannot read"),
        ("sound --require ''", "--require"),
        ("sound --require H100", "such as cuda_h100"),
        ("sound --seed 1", "report does not take --seed"),
    ],
)
def test_a_bad_call_writes_nothing(reporter, arguments, message):
    assert message in reporter(f"report {arguments} --out out", status=2).stderr
    assert not (reporter.folder / "out").exists()


def test_a_run_that_was_not_judged_does_not_stand_for_its_device(suite):
    suite("run small/emu_a100/fp16/none/off --steps 2 --out unjudged")
    assert "not judged: " in suite("report unjudged --require emu_a100", status=1).stdout
