"""What goes wrong in fp8 code that is written by hand, and which fixes `explain` verifies."""

import pytest
import torch
from fp8_loops import E4M3, Delayed, Fp8Linear, cast, labelled, mlp, training
from torch import nn

import amp_regress
from amp_regress._core import diagnosis


@pytest.fixture(autouse=True)
def _on_an_h100():
    with amp_regress.emulate("h100"):
        torch.manual_seed(0)
        yield


def explained(model, batches, **options):
    loop = training(model)
    return amp_regress.explain(loop.model, loop.step, batches, steps=len(batches), **options)


def fixes_of(answer):
    return {fix.remedy or fix.kind: fix for fix in answer.fixes}


def test_a_scale_that_is_never_updated_clips_growing_inputs():
    model = mlp(Fp8Linear(32, 32, input_scaling=Delayed(keeps_first=True)))
    answer = explained(model, labelled(change=lambda x, step: x * (0.1 if step == 0 else 1)))
    (finding,) = answer.findings
    assert (finding.kind, finding.module, finding.step) == ("clipped_values", "0", 1)
    assert "scaled.to(dtype)" in finding.code
    assert answer.cause == "fp8_stale_scale"
    assert fixes_of(answer).keys() == {"current_scales", "bf16_modules"}
    assert fixes_of(answer)["bf16_modules"].modules == ["0"]


def test_delayed_scaling_of_steady_values_is_sound():
    first = Fp8Linear(32, 32, input_scaling=Delayed(), gradient_scaling=Delayed())
    answer = explained(mlp(first), labelled(20))
    assert answer.ok, answer


def test_a_cast_that_does_not_saturate_is_the_fault():
    first = Fp8Linear(32, 32, gradient_scaling=Delayed(), saturates=False)
    answer = explained(mlp(first), labelled())
    fault = answer.first_fault
    assert (fault.module, fault.op, fault.dtype) == ("0", "aten::_to_copy", "e5m2")
    assert fault.reference > fault.limit == 57344
    assert (fault.phase, answer.cause) == ("backward", "fp8_stale_scale")
    assert {"saturated_casts", "current_scales"} <= fixes_of(answer).keys()


def test_a_scale_from_a_largest_value_of_zero_is_the_fault():
    first = Fp8Linear(32, 32, input_scaling=lambda x, _: 448 / x.abs().max())
    answer = explained(mlp(first), labelled(change=lambda x, step: x * (step != 3)))
    assert (answer.first_fault.step, answer.cause) == (3, "fp8_nonfinite_scale")
    assert "amax_floor" in fixes_of(answer)


def test_row_scales_cure_a_single_outlier():
    def with_outlier(inputs, step):
        inputs[0, 0] = 1e7
        return inputs

    model = nn.Sequential(Fp8Linear(32, 16), nn.LayerNorm(16))
    answer = explained(model, labelled(4, change=with_outlier))
    assert answer.cause == "fp8_outliers"
    assert answer.fixes[0].remedy == "row_scales"


def test_fast_accumulation_loses_a_gradient_that_sums_many_tokens():
    batches = [(torch.randn(8192, 16) / 2 + 1, torch.randint(2, (8192,)))] * 2
    answer = explained(nn.Sequential(Fp8Linear(16, 16, fast=True)), batches)
    (finding,) = answer.findings
    assert (finding.kind, finding.phase, finding.op) == (
        "long_sums",
        "backward",
        "aten::_scaled_mm",
    )
    assert answer.cause == "fp8_fast_accumulation"
    assert "no_fast_accum" in fixes_of(answer)
    assert explained(nn.Sequential(Fp8Linear(16, 16, fast=True)), batches, gpu="b200").ok


def findings_in(casting, steps=2, **options):
    watch = diagnosis.Watch(diagnosis.WatchOptions(**options))
    for step in range(steps):
        watch.begin_step(step)
        casting()
    watch.stop()
    return [(each.kind, each.cause) for each in watch.findings()]


def with_outliers(place):
    values = torch.randn(64, 64)
    values[place] = 1e7
    return values


def softmax_gradient():
    scores = (8 * torch.randn(1, 512) + torch.randn(16, 512)).softmax(1)
    return scores - torch.eye(512)[:16]


OUTLIERS, STALE = [("flushed_values", "fp8_outliers")], "fp8_stale_scale"
CASTS = {
    "normal values": (lambda: cast(torch.randn(64, 64), E4M3), []),
    "mostly zeros": (lambda: cast((torch.randn(64, 64) - 2).relu(), E4M3), []),
    "an outlier that fits": (lambda: cast(with_outliers((0, 0)).clamp(max=1e4), E4M3), []),
    "attention": (lambda: cast((8 * torch.randn(1, 512)).softmax(1).repeat(16, 1), E4M3), []),
    "a softmax's gradient": (lambda: cast(softmax_gradient(), E4M3), []),
    "a clamp for another purpose": (lambda: (1e4 * torch.randn(64)).clamp(-448, 448), []),
    "one outlier": (lambda: cast(with_outliers((0, 0)), E4M3), OUTLIERS),
    "a token of outliers": (lambda: cast(with_outliers(0), E4M3), OUTLIERS),
    "a channel of outliers": (lambda: cast(with_outliers((..., 0)), E4M3), OUTLIERS),
    "no scale": (lambda: (1e-4 * torch.randn(64, 64)).to(E4M3), [("flushed_values", STALE)]),
    "in inference mode": (
        torch.inference_mode()(lambda: cast(with_outliers((0, 0)), E4M3)),
        OUTLIERS,
    ),
    "a clamp in place": (
        lambda: (1e3 * torch.randn(256, 256)).clamp_(-448, 448).to(E4M3),
        [("clipped_values", STALE)],
    ),
}


@pytest.mark.parametrize("name", CASTS)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_which_casts_are_findings(name, as_on_a_gpu):
    casting, expected = CASTS[name]
    found = findings_in(casting, defers_cpu=as_on_a_gpu, reads_once_a_step=as_on_a_gpu)
    assert sorted(set(found)) == expected
