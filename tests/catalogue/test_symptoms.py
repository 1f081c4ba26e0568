"""What the outcome alone does not say about the catalogue's failures."""

import json
import math

import pytest


def steps_of(amp, scenario, guard, options=""):
    amp(f"run {scenario}/emu_a100/fp16/{guard}/dynamic {options} --out out")
    trace = amp.folder / f"out/traces/{scenario}/emu_a100.fp16.{guard}.dynamic.json"
    return json.loads(trace.read_text())["steps"]


def skips(steps):
    return sum(step["skipped"] for step in steps)


def test_training_recovers_from_the_batch_that_poisons_evaluation(amp):
    poisoned = steps_of(amp, "batch_norm_poisoned", "none")
    restored = steps_of(amp, "batch_norm_poisoned", "restore_buffers")
    assert [step["digest"] for step in poisoned] == [step["digest"] for step in restored]
    (outlier,) = (step["step"] for step in poisoned if step["loss"] == "nan")
    assert {step["measure"] for step in poisoned[outlier:]} == {"nan"}
    assert all(math.isfinite(step["measure"]) for step in restored)


def test_the_schedule_leads_by_the_steps_that_were_skipped(amp):
    steps = steps_of(amp, "scheduler_on_skipped_steps", "none")
    assert steps[-1]["measure"] == skips(steps) > 0


def test_a_resume_without_the_scaler_starts_its_search_again(amp):
    reset = steps_of(amp, "scaler_reset_on_resume", "none")
    saved = steps_of(amp, "scaler_reset_on_resume", "save_scaler")
    assert reset[:25] == saved[:25]
    assert reset[25]["loss_scale"] == 65536 > saved[25]["loss_scale"]
    assert reset[-1]["measure"] == skips(reset[:25])


@pytest.mark.parametrize(
    "cell",
    [
        "scaler_reset_on_resume/emu_a100/fp16/none/dynamic",
        "fp16_trainable_parameters/emu_a100/fp16/none/off",
        "bf16_lost_updates/emu_a100/bf16/stochastic_rounding/off",
    ],
)
def test_a_checkpoint_taken_after_the_mishap_resumes_exactly(amp, cell):
    amp(f"run {cell} --steps 28 --save saved")
    assert amp.cell(f"run {cell} --resume saved")["digest"] == amp.cell(f"run {cell}")["digest"]
