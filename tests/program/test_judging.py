"""How cells are run, judged and reported."""

import os
import pty

from program.runner import SMALL


def test_results_json_holds_the_documented_fields(amp):
    output = amp(
        "--filter 'double*/fp16/*' --filter 'double*/tf32/*' --emulate v100 --out out"
    ).stdout
    results = amp.results()
    assert results["format_version"] == 1
    cell = amp.cells()["double_loss_scaling/emu_v100/fp16/none/double"]
    expected = {
        "scenario": "double_loss_scaling",
        "device": "emu_v100",
        "emulated": True,
        "precision": "fp16",
        "guard": "none",
        "scaler": "double",
        "expected": "nonfinite_loss",
        "outcome": "nonfinite_loss",
        "status": "pass",
        "resume": "exact",
        "first_bad_loss_step": cell["steps"] - 1,
    }
    assert {key: cell[key] for key in expected} == expected
    assert cell["skipped_steps"] > 0
    assert amp.cells()["double_loss_scaling/emu_v100/fp16/none/off"]["resume"] is None
    skipped = amp.cells()["double_loss_scaling/emu_v100/tf32/none/off"]
    assert (skipped["status"], skipped["outcome"], skipped["digest"]) == ("skip", None, None)
    assert "no TF32" in skipped["reason"]

    assert "ok reproduced nonfinite_loss" in output
    assert "\x1b" not in output
    closing = output.splitlines()[-1]
    assert closing.startswith("3 passed, 0 failed, 1 skipped")
    assert f"0 real, 3 emulated; LibTorch {results['environment']['libtorch']}" in closing


def test_a_terminal_gets_progress_and_colour(suite):
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "NO_COLOR": ""}
    suite(f"--filter {SMALL} --seed 1", env=env, stdout=terminal, stderr=terminal)
    shown = os.read(screen, 65536).decode()
    assert "[0/2] small/emu_a100/" in shown
    assert "\x1b[32mok healthy" in shown


def test_digests_depend_on_the_seed_and_the_arithmetic_but_not_on_jobs(suite):
    def digests(options):
        output = suite(f"--filter 'small/*' --emulate all --out out {options}").stdout
        assert "outcomes alone were judged" in output
        assert {cell["golden"] for cell in suite.cells().values()} == {None}
        return {name: cell["digest"] for name, cell in suite.cells().items()}

    serial = digests("--seed 1 --jobs 1")
    assert digests("--seed 1 --jobs 3") == serial
    assert digests("--seed 2")[SMALL] != serial[SMALL]
    assert (
        serial[SMALL]
        == serial[SMALL.replace("a100", "ada")]
        != serial[SMALL.replace("a100", "gtx1660")]
    )


def test_a_shared_run_is_what_the_cell_would_give_alone(suite):
    for cell in (
        "small/emu_t4/fp16/none/off",
        "small/emu_v100/bf16/none/off",
        "small/emu_b200/tf32/none/off",
    ):
        shared = suite.cell(f"--filter {cell} --emulate all --seed 0")
        assert suite.cell(f"run {cell}")["digest"] == shared["digest"]


def test_a_failure_that_stops_reproducing_fails(suite):
    cell = suite.cell(f"--filter {SMALL} --seed 0", status=1, env={"FIXTURE_EXPECTS_NAN": "1"})
    assert (cell["status"], cell["outcome"]) == ("fail", "healthy")
    assert "did not reproduce" in cell["reason"]


def test_state_that_no_checkpoint_holds_fails_the_round_trip(suite):
    cell = suite.cell("--filter 'forgetful/*/dynamic'", status=1)
    assert (cell["outcome"], cell["resume"]) == ("healthy", "mismatch")
    assert "resumed from a checkpoint at step 5, loss at step 5" in cell["reason"]


def test_an_op_that_is_not_emulated_is_named(suite):
    output = suite("--filter 'recurrent/*' --seed 0 --out out").stdout
    assert "NOT EMULATED, so not computed as on the GPU: aten::rnn_tanh" in output
    assert [cell["unemulated_ops"] for cell in suite.cells().values()] == [[], ["aten::rnn_tanh"]]


def test_diff_finds_the_first_step_and_op(suite):
    suite(f"run {SMALL} --trace-ops --out a")
    suite(f"run {SMALL} --out plain")
    assert "0 of 1 cells differ" in suite("diff a plain").stdout
    suite(f"run {SMALL} --trace-ops --out b", env={"FIXTURE_DRIFT": "1.01"})
    output = suite("diff a b", status=1).stdout
    assert "in B, loss at step 6 is" in output
    assert "of step 6, aten::mul Float[], gives other bits" in output
    assert "--trace-ops" in suite("diff plain b", status=1).stdout
    suite("run small/emu_a100/fp32/none/off --out other")
    assert "only in B" in suite("diff a other", status=1).stdout


def test_diff_does_not_take_two_crashes_for_agreement(suite):
    suite("--filter 'crashes/*/fp16/*' --out crashed", status=1)
    assert "neither has a trace" in suite("diff crashed crashed", status=1).stdout
    assert (
        "nothing is checked" in suite("--filter 'small/*/tf32/*' --emulate t4 --out skipped").stderr
    )
    suite("diff skipped skipped")


def test_a_file_that_a_worker_cannot_write_costs_one_cell(suite):
    (suite.folder / "out/ops/small/emu_a100.fp16.none.off.json").mkdir(parents=True)
    result = suite("--filter 'small/*/fp16/*' --seed 0 --trace-ops --out out", status=2)
    assert "emu_a100.fp16.none.off.json: cannot write" in result.stderr
    assert [cell["status"] for cell in suite.cells().values()] == ["fail", "pass", "pass"]


def test_a_late_failure_that_comes_early_fails(suite):
    env = {"FIXTURE_EXPECTS_NAN": "1", "FIXTURE_DRIFT": "inf"}
    cell = suite.cell(f"--filter {SMALL} --seed 0", status=1, env=env)
    assert cell["outcome"] == cell["expected"]
    assert "at step 6, but the report's failure comes after 10" in cell["reason"]


def test_run_shows_the_measure_and_the_control_that_a_diverged_cell_is_judged_by(amp):
    output = amp("run batch_norm_poisoned/emu_a100/fp16/none/dynamic").stdout
    header, *rows, evidence, outcome = output.splitlines()[1:]
    assert header.endswith("evaluation loss")
    assert rows[-1].endswith(" nan")
    assert evidence.startswith("final evaluation loss nan, control 0.")
    assert outcome.startswith("diverged")
