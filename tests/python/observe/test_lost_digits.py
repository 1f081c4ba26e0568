"""Small errors that count because one line has lost the digits, and like ones that do not."""

import copy

import pytest
import torch
from reported_loops import BF16, REPORTS, classes, perceptron, stepping
from torch import nn
from torch.nn import functional

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


def findings_of(model, step, batches):
    with amp_regress.watch(model) as watch:
        for batch in batches:
            step(batch)
    return watch.findings


@pytest.mark.parametrize("columns", [8, 40, 300])
@pytest.mark.parametrize(("offset", "expected"), [(2015, ["merged_values"]), (0, [])])
def test_a_year_among_any_number_of_columns(columns, offset, expected):
    model = perceptron(columns)
    batches = classes(3, width=columns)
    for x, _ in batches:
        x[:, -3] = offset + 10 * torch.rand(len(x))
    step = stepping(model, lambda x, y: functional.cross_entropy(model(x), y))
    assert [each.kind for each in findings_of(model, step, batches)] == expected


def test_an_idle_channel_of_a_frozen_encoder_is_no_input():
    encoder, model = nn.Linear(16, 16).cuda().requires_grad_(False), perceptron()
    encoder.weight[0] *= 0.01
    encoder.bias[0] = 9
    inner = stepping(model, lambda x, y: functional.cross_entropy(model(x), y))
    assert not findings_of(model, lambda batch: inner((encoder(batch[0]), batch[1])), classes(3))


@pytest.mark.parametrize(("dtype", "expected"), [(BF16, ["cancellation"]), (torch.float32, [])])
def test_a_statistic_that_is_saved_for_the_backward_pass(dtype, expected):
    class LogSumExp(torch.autograd.Function):
        @staticmethod
        def forward(context, scores):
            total = scores.logsumexp(1, keepdim=True)
            context.save_for_backward(scores, total.to(dtype))
            return total

        @staticmethod
        def backward(context, gradient):
            scores, total = context.saved_tensors
            return gradient * (scores - total).exp()

    model = perceptron()

    def loss_of(x, y):
        scores = model(x).float() + 90
        return (LogSumExp.apply(scores) - scores.gather(1, y[:, None])).mean()

    findings = findings_of(model, stepping(model, loss_of), classes(3))
    assert [each.kind for each in findings] == expected


@pytest.mark.parametrize(
    "integers_of",
    [
        lambda model, x: (model(x).tanh() * 32767).to(torch.int16),
        lambda model, x: (model(x), (x.double() * 2**32).round()),
    ],
    ids=["samples of a sound", "fixed point"],
)
def test_integers_that_are_no_indices(integers_of):
    model = perceptron(16, 64).cuda().to(BF16)
    step = torch.no_grad()(lambda batch: integers_of(model, batch[0].to(BF16)))
    assert not findings_of(model, step, classes(2))


def test_the_noise_of_a_deep_network_is_not_blamed_on_its_residual_stream():
    """In pure bf16, a few lines of the block make most of the error, and a margin magnifies it."""

    class Block(nn.Linear):
        def forward(self, x):
            return x + 0.1 * super().forward(functional.layer_norm(x, [32]))

    layers = nn.Embedding(32, 32), *(Block(32, 32) for _ in range(24)), nn.Linear(32, 32)
    model = nn.Sequential(*layers).cuda().to(BF16)
    reference = copy.deepcopy(model).requires_grad_(False)
    model.requires_grad_(False).shift = nn.Parameter(torch.zeros(32))

    def loss_of(tokens):
        ours = model[1:](model[0](tokens) + model.shift.to(BF16))
        ours, theirs = (
            each.float().log_softmax(-1)[..., 0].sum(1) for each in (ours, reference(tokens))
        )
        return functional.softplus((ours - theirs).diff()).mean()

    batches = [(x,) for x in torch.randint(32, (5, 8, 16))]
    step = stepping(model, loss_of, rate=1e-3, dtype=None)
    with amp_regress.watch(model) as watch:
        for batch in batches:
            step(batch)
    assert watch.gradient_error > 0.01
    assert not watch.findings


def test_a_policy_that_warms_up_does_not_disagree_with_its_reference():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 64)).cuda()
    reference = copy.deepcopy(model).requires_grad_(False)

    def loss_of(prompt):
        new, old = (each(prompt).float().log_softmax(-1)[..., 0] for each in (model, reference))
        return -((new - old).exp() * (prompt % 2 - 0.5)).mean()

    batches = [(x,) for x in torch.randint(32, (5, 8, 64))]
    assert not findings_of(model, stepping(model, loss_of, rate=1e-6), batches)


@pytest.mark.parametrize(("autocasts", "expected"), [(False, ["disagreement"]), (True, [])])
def test_a_ratio_that_is_taken_by_dividing(autocasts, expected):
    model = nn.Linear(16, 64)

    def loss_of(x, y):
        with torch.no_grad(), torch.autocast("cuda", BF16, enabled=autocasts):
            old = model(4 * x).float().softmax(1)
        with torch.autocast("cuda", BF16, cache_enabled=False):
            new = model(4 * x).softmax(1)
        return (new / old * (y[:, None] + torch.arange(64)).sin()).mean()

    findings = findings_of(model, stepping(model, loss_of, dtype=None), classes(3))
    assert [each.kind for each in findings] == expected


def test_the_rounding_of_a_buffer_from_before_the_watch_is_an_estimate():
    (finding,) = findings_of(*REPORTS["rotary_frequencies"][0](False)[:2], classes(3, rows=2048))
    assert "storing what this line reads in bf16" in finding.text
    assert finding.effect.is_estimate


@pytest.mark.parametrize(("dtype", "status"), [("bfloat16", 1), ("float32", 0)])
def test_a_recurrent_state_that_drifts_over_many_forward_passes(project, dtype, status):
    project.write(
        "decode.py",
        f"""
        import torch
        class Cell(torch.nn.Linear):
            def forward(self, x, state):
                state.copy_(0.9985 * state.float() + 1e-4 * x.float() * (state < 0.01))
                return super().forward(state.bfloat16())
        torch.manual_seed(0)
        cell, state = Cell(64, 8).cuda().bfloat16(), torch.randn(64).cuda().to(torch.{dtype})
        with torch.no_grad():
            for x in torch.randn(200, 64).cuda():
                cell(x, state)
        """,
    )
    answer = project.run("decode.py", status).answer
    assert (answer["measured"]["output_error"] > 0.05) == bool(status)


@pytest.mark.parametrize(("cast", "status"), [("", 1), (".float()", 0)])
def test_a_rollout_ahead_of_a_scripts_first_step_keeps_its_twins(project, cast, status):
    project.write(
        "ppo.py",
        f"""
        import torch
        torch.manual_seed(0)
        policy = torch.nn.Linear(16, 64).cuda()
        optimizer = torch.optim.SGD(policy.parameters(), 1e-3)
        logits_of = torch.autocast("cuda", torch.bfloat16)(lambda x: policy(5 * x))
        for x in torch.randn(3, 32, 16).cuda():
            with torch.no_grad():
                old = (logits_of(x).float() / 0.7).log_softmax(1)
            scaled = logits_of(x){cast} / 0.7
            ratio = (scaled.float().log_softmax(1) - old).exp()
            (ratio[:, :16] * x).mean().backward()
            optimizer.step()
        """,
    )
    findings = project.run("ppo.py", status).answer["findings"]
    assert [(each["kind"], each["line"]) for each in findings] == [("disagreement", 10)] * status


@pytest.mark.parametrize(("dtype", "expected"), [(BF16, ["cancellation"]), (torch.float32, [])])
def test_a_few_picks_after_the_model(dtype, expected):
    model = nn.Linear(16, 32).cuda()

    @torch.no_grad()
    def step(batch):
        cosines = 0.9 + model(batch[0]) / 50
        return cosines.to(dtype).sum(1).topk(10)

    assert [each.kind for each in findings_of(model, step, classes(1, rows=200))] == expected


def test_gradients_with_more_noise_than_signal_are_never_healthy():
    """No five lines make most of the error: each module's call is an origin of its own."""
    model = nn.Sequential(nn.Linear(16, 16), *(nn.Softshrink(0.013) for _ in range(24)))
    step = stepping(
        model,
        lambda x, _: (3000 * model[1:](model[0](9 * x).to(BF16)).float()).sin().mean(),
        dtype=None,
    )
    findings = findings_of(model, step, classes(3))
    assert findings[0].effect.error > 1
    assert "the largest of many roundings" in findings[0].text


@pytest.mark.parametrize(("is_fixed", "expected"), [(False, ["cancellation"]), (True, [])])
@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_fixed_filter_is_no_layer(is_buffer, is_fixed, expected, monkeypatch):
    """Local variances, as SSIM takes them."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = nn.Conv2d(1, 1, 1).cuda()
    window = torch.full((1, 1, 7, 7), 1 / 49).cuda()
    if is_buffer:
        model.register_buffer("window", window)

    @torch.no_grad()
    @torch.autocast("cuda", torch.float16)
    def step(image):
        restored = image + 0.001 * model(torch.randn_like(image))
        with torch.autocast("cuda", torch.float16, enabled=not is_fixed):
            mean, square = functional.conv2d(torch.cat([restored, restored**2]), window)
            return square - mean.float() ** 2

    images = 0.9 + 0.02 * torch.rand(3, 1, 1, 24, 24).cuda()
    assert [each.kind for each in findings_of(model, step, images)] == expected


@pytest.mark.parametrize(
    ("ramp", "status"),
    [
        ("torch.linspace(-300, 300, 1000, device='cuda')", 1),
        ("torch.arange(1000, device='cuda') / 2", 1),
        ("torch.linspace(-300, 300, 1000, device='cuda', dtype=torch.float32)", 0),
    ],
)
def test_roundings_to_a_default_dtype_of_bf16(project, ramp, status):
    project.write(
        "waves.py",
        f"""
        import torch
        torch.set_default_dtype(torch.bfloat16)
        model = torch.nn.Linear(1000, 8).cuda()
        with torch.no_grad():
            for rate in (1, 2, 4):
                angles = {ramp}
                model((rate * angles.float()).sin().bfloat16()[None])
        """,
    )
    findings = project.run("waves.py", status).answer["findings"]
    assert [(each["kind"], each["line"]) for each in findings] == [("merged_values", 7)] * status


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("dtype", "status"), [("float16", 1), ("bfloat16", 0)])
def test_an_optimisers_state_that_is_cast_between_two_steps(project, dtype, status, foreach):
    project.write(
        "resume.py",
        f"""
        import torch
        torch.manual_seed(0)
        model = torch.nn.Linear(32, 64).cuda()
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, foreach={foreach})
        for step in range(14):
            if step == 11:
                for state in optimizer.state.values():
                    state["exp_avg_sq"] = state["exp_avg_sq"].to(torch.{dtype}).float()
            optimizer.zero_grad()
            (model(torch.randn(256, 32).cuda()).square().mean() / 10).backward()
            optimizer.step()
        """,
    )
    findings = project.run("resume.py", status).answer["findings"]
    assert [(each["kind"], each["line"]) for each in findings] == [("rounding_error", 9)] * status


@pytest.mark.parametrize("steps", [3, 6, 20])
@pytest.mark.parametrize(("later_rate", "expected"), [(3e-2, []), (1e-5, ["lost_updates"])])
def test_updates_that_only_the_first_steps_lose(steps, later_rate, expected):
    model = nn.Linear(16, 4).cuda().to(BF16)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    rates = iter([1e-5, 1e-5] + [later_rate] * steps)

    def step(batch):
        optimizer.param_groups[0]["lr"] = next(rates)
        optimizer.zero_grad()
        functional.cross_entropy(model(batch[0].to(BF16)).float(), batch[1]).backward()
        optimizer.step()

    assert [each.kind for each in findings_of(model, step, classes(steps))] == expected
