"""Pairs of runs whose true relation is known by construction."""

import functools

import pytest
import torch
from traced_runs import diff_of, trace_of, train

from amp_regress._core import comparing

RELU = {"act": "relu"}
DROPOUT = {"dropout": 0.1}
FP16 = {"dtype": torch.float16}
NOISE = {"fused": True}


def pair(common, change):
    return diff_of(trace_of(train, **common), trace_of(train, **common | change))


class AdamWithoutBiasCorrection(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * each.grad
            state["square"] = 0.999 * state.get("square", 0) + 0.001 * each.grad**2
            each -= self.param_groups[0]["lr"] * state["mean"] / (state["square"].sqrt() + 1e-8)


@pytest.mark.parametrize(
    ("common", "change"),
    [
        (DROPOUT, {}),
        (DROPOUT | RELU, {"reentrant": False}),
        (DROPOUT, {"reentrant": True}),
        ({}, {"wrapped": True}),
    ],
)
def test_identical(common, change):
    answer = pair(common, change)
    assert (answer.verdict, answer.first, answer.compared_steps) == ("identical", None, 3)


@pytest.mark.parametrize(
    ("common", "change"),
    [
        ({}, NOISE),
        ({}, FP16),
        ({}, {"dtype": None}),
        ({"dtype": None}, NOISE),
        ({}, {"parts": 2}),
        ({}, {"weights": torch.bfloat16}),
        ({}, {"optimizer": functools.partial(torch.optim.AdamW, fused=True)}),
        ({"clip": 0.1}, FP16 | {"optimizer": functools.partial(torch.optim.AdamW, fused=True)}),
        (RELU, FP16 | NOISE | {"parts": 4}),
        (RELU | DROPOUT, NOISE | {"reentrant": True}),
        ({}, NOISE | {"wrapped": True}),
        ({"steps": 24}, NOISE),
    ],
)
def test_rounding(common, change):
    answer = pair(common, change)
    assert (answer.verdict, answer.first.kind) == ("rounding", "bits")
    assert not [each for each in answer.not_compared if "weights" in each or "gradients" in each]


def stays_in_eval_mode(model, step):
    model.train(step < 1)


def clamps_a_weight(model, step):
    model.head.weight.data.clamp_(-0.1, 0.1)


def freezes(model, step):
    model.block.up.weight.requires_grad_(False)


@pytest.mark.parametrize(
    ("common", "change", "place"),
    [
        ({}, {"seed": 1}, (0, "start", "weights", "embed")),
        ({}, {"data_seed": lambda step: step + 1}, (0, "forward", "batch", None)),
        ({}, {"label_shift": 2}, (0, "forward", "batch", None)),
        ({}, NOISE | {"data_seed": lambda step: step % 2}, (2, "forward", "batch", None)),
        (DROPOUT, {"parts": 2}, (0, "forward", "random", "block.drop")),
        (
            DROPOUT,
            NOISE | {"after_step": stays_in_eval_mode},
            (2, "forward", "random", "block.drop"),
        ),
        ({}, NOISE | {"rate": 3.001e-3}, (0, "update", "learning_rate", None)),
        ({}, NOISE | {"loss_factor": 1.01}, (0, "forward", "gradient_factor", None)),
        ({"clip": 0.01}, {"loss_factor": 2}, (0, "forward", "gradient_factor", None)),
        ({}, NOISE | {"divided_by": 2}, (0, "update", "gradient_factor", None)),
        ({}, NOISE | {"clip": 0.01}, (0, "update", "gradient_factor", None)),
        (FP16, {"first_scale": 2**30}, (0, "update", "skipped", None)),
        ({}, NOISE | {"zeroes": False}, (1, "update", "applied_gradient", "embed")),
        ({}, NOISE | {"optimizer": AdamWithoutBiasCorrection}, (0, "update", "update", "embed")),
        ({}, {"after_step": clamps_a_weight}, (1, "start", "weights", "head")),
        ({}, NOISE | {"after_step": freezes}, (1, "backward", "trained", "block.up")),
        ({}, {"steps": 2}, (2, "start", "length", None)),
    ],
)
def test_the_simple_things_are_named(common, change, place):
    first = pair(common, change).first
    assert (first.step, first.phase, first.kind, first.module) == place


@pytest.mark.parametrize(
    ("common", "change", "place", "code"),
    [
        ({}, NOISE | {"act": "tanh"}, ("forward", "block.act", "aten::gelu"), "self.act("),
        (
            {},
            FP16 | {"act": "tanh", "parts": 2},
            ("forward", "block.act", "aten::gelu"),
            "self.act(",
        ),
        (
            RELU,
            FP16 | {"epsilon": 1e-3},
            ("forward", "block.norm", "aten::native_layer_norm"),
            "norm",
        ),
        ({}, {"sees": 2}, ("forward", "block", "aten::triu"), "triu"),
        ({}, NOISE | {"wrong_gradient": True}, ("backward", "block", "aten::mul"), "* 1.002"),
        (DROPOUT, {"dropout": 0.11}, ("forward", "block.drop", "aten::native_dropout"), "drop"),
    ],
)
def test_a_change_below_one_rounding_gets_its_op_and_line(common, change, place, code):
    answer = pair(common, change)
    first = answer.first
    assert (answer.verdict, first.step) == ("different", 0)
    assert (first.phase, first.module, first.op) == place
    assert code in first.code
    assert first.file.endswith("traced_runs.py")
    assert first.error > first.allowed > 0


def test_another_epsilon_counts_even_below_the_rounding_of_fp32():
    first = pair({}, NOISE | {"epsilon": 0.99e-5}).first
    assert (first.kind, first.module, first.b["arguments"]) == (
        "output",
        "block.norm",
        "eps=9.9e-06",
    )


def test_both_runs_arguments_are_shown():
    first = pair({}, {"act": "tanh"}).first
    assert (first.a["arguments"], first.b["arguments"]) == (None, "approximate=tanh")


def test_a_change_in_the_loss_is_placed_outside_the_model():
    first = pair(RELU, NOISE | {"smoothing": 0.01}).first
    assert (first.phase, first.kind, first.module) == ("forward", "loss", None)
    assert "cross_entropy" in first.code


def test_a_factor_that_is_divided_out_is_only_listed():
    answer = pair({"clip": 0.1}, {"loss_factor": 3, "divided_by": 3})
    assert answer.verdict == "rounding"
    assert "a factor of 3 on the gradients, which is divided out again" in answer.changes
    answer = pair(FP16, {"first_scale": 512})
    assert answer.verdict != "different"
    assert "loss scale in step 0: 256 -> 512" in answer.changes


def test_another_gpu_is_listed():
    answer = diff_of(trace_of(train, "a100", **FP16), trace_of(train, "t4", **FP16))
    assert answer.verdict != "different"
    assert "GPU emulated a100 -> emulated t4" in answer.changes
    assert len(answer.a["loss"]) == len(answer.b["grad_norm"]) == 3


def test_values_for_padding_that_no_gradient_sees_are_only_noted():
    def loop(filler):
        torch.manual_seed(0)
        layer = torch.nn.Linear(16, 16).cuda()
        model = torch.nn.Sequential(layer)
        is_padding = torch.arange(8, device="cuda")[:, None] >= 6
        layer.register_forward_hook(lambda *call: call[2].masked_fill(is_padding, filler))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.randn(8, 16).cuda())[:6].square().mean().backward()
        optimizer.step()

    answer = diff_of(trace_of(loop, filler=0), trace_of(loop, filler=1))
    assert answer.verdict == "rounding"
    assert "training does not feel it" in answer.notes[0]


def test_inference():
    def infer(dtype, approximate):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 64), torch.nn.GELU(approximate), torch.nn.Linear(64, 16)
        model = torch.nn.Sequential(*layers).cuda()
        with torch.no_grad(), torch.autocast("cuda", dtype):
            for _ in range(2):
                model(torch.randn(8, 16).cuda())

    first = trace_of(infer, dtype=torch.bfloat16, approximate="none")
    sound = diff_of(first, trace_of(infer, dtype=torch.float16, approximate="none"))
    assert (sound.verdict, sound.compared_steps) == ("rounding", 2)
    changed = diff_of(first, trace_of(infer, dtype=torch.float16, approximate="tanh"))
    assert (changed.verdict, changed.first.module) == ("different", "1")
    assert diff_of(first, trace_of(train)).verdict == "different"


@pytest.mark.parametrize("has_softmax", [False, True])
def test_what_inference_makes_of_the_outputs_is_named_as_not_compared(has_softmax):
    def infer():
        torch.manual_seed(0)
        with torch.no_grad():
            scores = torch.nn.Linear(16, 4).cuda()(torch.randn(8, 16).cuda())
        return scores.softmax(1) if has_softmax else scores

    answer = diff_of(trace_of(infer), trace_of(infer))
    assert ("computes from a model's outputs" in str(answer)) == has_softmax


@functools.cache
def uninterrupted():
    switches = FP16 | DROPOUT | {"steps": 5, "saved": {}}
    return switches, trace_of(train, **switches)


def test_a_faithful_resume_is_identical_either_way_round():
    switches, whole = uninterrupted()
    resumed = trace_of(train, **switches, resumes_without=set())
    answer = diff_of(whole, resumed)
    assert (answer.verdict, answer.compared_steps, answer.b["first_step"]) == ("identical", 3, 2)
    assert answer.resumed == {"run": "b", "step": 2, "not_restored": []}
    assert diff_of(resumed, whole).resumed == {"run": "a", "step": 0, "not_restored": []}


@pytest.mark.parametrize(
    ("forgotten", "names", "step"),
    [
        ({"scaler"}, ["the scaler"], 2),
        ({"schedule"}, ["the schedule"], 3),
        ({"optimizer"}, ["the optimiser state", "the schedule"], 2),
        ({"generators"}, ["the random generators"], 2),
        ({"data"}, ["the place in the data"], 2),
        (
            {"scaler", "schedule", "data"},
            ["the scaler", "the place in the data", "the schedule"],
            2,
        ),
    ],
)
def test_what_a_checkpoint_did_not_bring_back(forgotten, names, step):
    switches, whole = uninterrupted()
    answer = diff_of(whole, trace_of(train, **switches, resumes_without=forgotten))
    assert (answer.verdict, answer.first.step) == ("different", step)
    assert answer.resumed["not_restored"] == names
    assert all(name in answer.first.text for name in names)


def test_a_golden_is_a_sample_that_still_tells():
    def golden(**switches):
        return comparing.StoredRun(trace_of(train, **switches), "run").golden()

    recorded = golden(steps=6)
    assert diff_of(recorded, trace_of(train, steps=6), True).verdict == "identical"
    assert diff_of(recorded, trace_of(train, steps=6, **FP16), True).verdict == "rounding"
    first = diff_of(recorded, trace_of(train, steps=6, act="tanh", **NOISE), True).first
    assert (first.module, first.op) == ("block.act", "aten::gelu")
    late = trace_of(train, steps=6, data_seed=lambda step: min(step, 4))
    assert diff_of(recorded, late, True).first.step == 5


def test_a_golden_of_a_deep_model_grows_by_a_fixed_sample():
    def deep(steps, dtype=torch.bfloat16, last_rate=1e-3):
        torch.manual_seed(0)
        layers = (
            torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)) for _ in range(30)
        )
        model = torch.nn.Sequential(*layers).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = last_rate if step == 3 else 1e-3
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype):
                model(torch.randn(16, 8).cuda()).sin().mean().backward()
            optimizer.step()

    short, long = (comparing.StoredRun(trace_of(deep, steps=x), "").golden() for x in (2, 4))
    assert len(long) - len(short) < 2 * 14_000
    answer = diff_of(long, trace_of(deep, steps=4, dtype=torch.float16), True)
    assert answer.verdict == "rounding"
    assert "not in the golden's sample" in answer.not_compared[0]
    first = diff_of(long, trace_of(deep, steps=4, last_rate=2e-3), True).first
    assert (first.step, first.kind) == (3, "learning_rate")
