"""Holds watch and explain to their columns of the comparison in the README."""

import runpy
from pathlib import Path

import pytest
import torch

import amp_regress

CASES = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/five_failures.py"))["CASES"]
EXPECTED = {
    "running sum": (("forward", "conv"), "running_sum_overflow", "fp32_modules"),
    # Its convolution in fp32 would be nearly all of the model.
    "dead filters": (("backward", "norm"), "gradients_too_large", "bf16"),
    "growing gradients": (("backward", "head"), "scale_too_high", "dynamic_scaler"),
    # Its weights grow huge and stay finite, so no op is at fault.
    "scaled twice": (None, "scaled_twice", "single_scaler"),
    "fp16 reduction": (("forward", ""), "running_sum_overflow", "fp32_lines"),
    "sound: routine skips": (None, "none", None),
    "sound: causal mask": (None, "none", None),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_place_cause_and_first_fix(case):
    torch.manual_seed(0)
    with amp_regress.emulate(case.gpu):
        model, step = case.build()
        answer = amp_regress.explain(model, step, steps=case.steps, loss_scale=case.loss_scale)
        with amp_regress.watch(model, loss_scale=case.loss_scale) as watch:
            for _ in range(case.steps):
                step()
    place = watch.first_fault and (watch.first_fault.phase, watch.first_fault.module)
    first_fix = answer.fixes[0].kind if answer.fixes else None
    assert (place, answer.cause, first_fix) == EXPECTED[case.name]
