"""The shadow's figures, held against the same step run once more in fp32."""

import copy
import json

import pytest
import torch
from reported_loops import BF16, bf16, classes, perceptron, stepping
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(16, 32), nn.Linear(32, 4), function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def attend(h, groups=4, **options):
    heads = h.view(2, 16, 4, 8).transpose(1, 2)
    keys = heads[:, :groups].flip(-1)
    out = functional.scaled_dot_product_attention(heads, keys, keys.tanh(), **options)
    return out.transpose(1, 2).reshape(32, 32)


def in_place_on_views(h):
    h = h.clone()
    h[:, ::2] *= 1.7
    h.T[3:9].add_(0.3)
    buffer = h.new_zeros(32, 64)
    buffer[:, 16:48] = h
    return buffer[:, 8:40] + h


def rotated(h):
    turns = torch.polar(torch.ones(32, 16), torch.arange(512.0).view(32, 16))
    return torch.view_as_real(torch.view_as_complex(h.float().view(32, 16, 2)) * turns).flatten(1)


def convolved(h):
    images = h.view(32, 2, 4, 4)
    mixed = functional.conv2d(images, torch.linspace(-1, 1, 36).view(2, 2, 3, 3), padding=1)
    return functional.batch_norm(images + mixed, None, None, training=True).flatten(1).tanh()


SMOOTH = {
    "gelu": functional.gelu,
    "layer norm": lambda h: functional.layer_norm(h, [32]),
    "convolution": convolved,
    "causal attention": lambda h: attend(h, is_causal=True),
    "masked attention": lambda h: attend(h, attn_mask=torch.arange(16)[None] < 12),
    "grouped attention": lambda h: attend(h, 2, enable_gqa=True),
    "views": in_place_on_views,
    "complex": rotated,
    "checkpoint": lambda h: checkpoint(torch.tanh, h, use_reentrant=False),
    "reentrant checkpoint": lambda h: checkpoint(torch.tanh, h, use_reentrant=True),
}


def gradients_of(model, x, dtype):
    model.zero_grad()
    with torch.autocast("cuda", dtype or BF16, enabled=dtype is not None):
        out = model(x)
    (out.float() - x[:, :4]).square().sum().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def distance(values, exact):
    return ((values.float() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("name", SMOOTH)
def test_the_gradient_error_is_that_of_a_run_in_fp32(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = Around(SMOOTH[name]).cuda(), torch.randn(32, 16)
    exact = gradients_of(model, x, None)
    with amp_regress.watch(model) as watch:
        rounded = gradients_of(model, x, dtype)
    assert watch.gradient_error == pytest.approx(distance(rounded, exact), rel=0.01)
    assert "Not checked" not in str(watch)


@pytest.fixture
def products():
    """monkeypatch cannot restore these switches, which are no real attributes."""
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = False


def test_tf32_is_measured_and_fp32_is_not(products):
    model, x = perceptron().cuda(), torch.randn(32, 16)
    with amp_regress.watch(model) as watch:
        exact = gradients_of(model, x, None)
    assert watch.gradient_error is None
    products.allow_tf32 = True
    with amp_regress.watch(model) as watch:
        rounded = gradients_of(model, x, None)
    assert watch.gradient_error == pytest.approx(distance(rounded, exact), rel=0.01)
    assert "ordinary for tf32" in str(watch)


def test_fp8_is_measured():
    class Product(nn.Module):
        def forward(self, a, b):
            narrow = [(8 * each).to(torch.float8_e4m3fn) for each in (a, b)]
            scale = torch.tensor(1 / 8)
            return torch._scaled_mm(narrow[0], narrow[1].T, scale, scale, out_dtype=BF16)

    model, (a, b) = Product(), torch.randn(2, 32, 32)
    with amp_regress.emulate("h100"), amp_regress.watch(model) as watch:
        out = model(a, b)
    assert watch.output_error == pytest.approx(distance(out, a @ b.T), rel=0.01)
    assert not watch.findings


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_output_error_is_that_of_a_run_in_fp32(mode):
    model, x = Around(SMOOTH["causal attention"]).cuda(), torch.randn(32, 16)
    with mode():
        exact = model(x)
        with amp_regress.watch(model) as watch, bf16():
            rounded = model(x)
    assert watch.output_error == pytest.approx(distance(rounded, exact), rel=0.01)
    assert watch.gradient_error is None


@pytest.mark.parametrize(
    "function",
    [
        lambda h: functional.dropout(h, 0.5),
        lambda h: h * torch.rand_like(h),
        lambda h: h + ((8 * h).round() / 8 - h).detach(),
        lambda h: attend(h, dropout_p=0.3),
        lambda h: (h - h.detach() + 0.01 * h.detach()).relu(),
    ],
    ids=["dropout", "draws", "straight through", "attention with dropout", "relu"],
)
def test_the_twin_takes_the_real_draws_and_decisions(function):
    model = Around(function).cuda()
    with amp_regress.watch(model) as watch:
        gradients_of(model, torch.randn(32, 16), BF16)
    assert 1e-4 < watch.gradient_error < 0.01


def test_it_changes_no_bit_of_the_run():
    def trained(is_watched):
        torch.manual_seed(0)
        layers = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Dropout(0.1)
        model = nn.Sequential(*layers, Around(in_place_on_views))
        step = stepping(model, lambda x, y: functional.cross_entropy(model(x), y))
        with amp_regress.watch(model) if is_watched else torch.enable_grad():
            losses = [step(batch) for batch in classes(3)]
        return losses, model.state_dict(), torch.rand(4)

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


@torch.library.custom_op("shadow_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def test_an_op_that_loses_its_twins_is_not_checked():
    halved.register_autograd(lambda _, gradient: gradient / 2)
    model = Around(halved)
    step = stepping(model, lambda x, y: functional.cross_entropy(model(x), y))
    answer = amp_regress.explain(model, step, classes(2), steps=2, search=False)
    (gap,) = json.loads(answer.to_json())["not_checked"]
    assert "shadow_tests::halved (2 calls)" in gap


@pytest.mark.parametrize(
    "product",
    [
        lambda a, _: torch.mm(a, a.T, out_dtype=torch.float32),
        lambda a, _: torch.bmm(a[None], a.T[None], out_dtype=torch.float32),
        lambda a, c: torch.addmm(c, a, a.T, out_dtype=torch.float32, beta=2, alpha=3),
        lambda a, c: torch.addmm(c, a, a.T, out_dtype=torch.float32, out=c),
        lambda a, c: torch.baddbmm(c[None], a[None], a.T[None], out_dtype=torch.float32),
    ],
    ids=["mm", "bmm", "addmm", "addmm with out", "baddbmm"],
)
def test_a_product_with_an_out_dtype_keeps_its_twins(product):
    class Scores(nn.Linear):
        def forward(self, x):
            return product(super().forward(x), torch.ones(len(x), len(x)).cuda())

    model = Scores(16, 16).cuda()
    with amp_regress.watch(model) as watch, torch.no_grad(), bf16():
        model(torch.randn(8, 16))
    assert 1e-4 < watch.output_error < 0.01


def test_a_healthy_answer_has_its_figures():
    model = perceptron()
    step = stepping(model, lambda x, y: functional.cross_entropy(model(x), y))
    answer = amp_regress.explain(model, step, classes(2), steps=2, search=False)
    measured = json.loads(answer.to_json())["measured"]
    assert measured["gradient_error"] == answer.gradient_error
    assert sorted(measured["modules"]) == ["0", "2"]
    assert "of fp32's, which is ordinary for bf16" in str(answer)


def test_the_error_without_a_line_is_that_of_a_run_with_the_line_in_fp32():
    def watched(is_fixed):
        def shifted(h):
            with bf16(False):
                raised = (h.float() if is_fixed else h) + 200
            return raised.float() - 200

        torch.manual_seed(0)
        model = Around(shifted)
        step = stepping(model, lambda x, y: functional.cross_entropy(model(x), y), rate=0)
        with amp_regress.watch(model) as watch:
            for batch in classes(1) * 2:
                step(batch)
        return watch

    broken, fixed = watched(False), watched(True)
    (finding,) = broken.findings
    assert "+ 200" in finding.code
    assert not finding.effect.is_estimate
    assert finding.effect.error == pytest.approx(broken.gradient_error)
    assert finding.effect.without == pytest.approx(fixed.gradient_error, rel=0.3)
    assert "with this line in fp32" in str(finding)


def test_a_cancellation_that_does_no_harm_is_no_finding():
    """The noisy difference shifts all logits of a row alike, which a softmax ignores."""
    model = nn.Sequential(*(perceptron(16, 16) for _ in range(6)))
    frozen = copy.deepcopy(model).cuda().requires_grad_(False)

    def loss_of(x, y):
        logits = model(x).float()
        raised = frozen[0](x)[:, :1] + 30
        shift = (raised.float() - 30).square()
        return functional.cross_entropy(logits - shift, y)

    step, batches = stepping(model, loss_of), classes(2)
    with amp_regress.watch(model) as watch:
        step(batches[0])
        assert not watch.findings
        step(batches[1])
    assert not watch.findings


def test_a_nan_that_is_never_selected_is_no_fault():
    model = nn.Identity()
    with amp_regress.watch(model) as watch:
        spread = torch.rand(8).std(0, keepdim=True)
        model(spread.where(spread > 0, torch.full_like(spread, torch.nan)))
    assert watch.first_fault is None


@pytest.mark.parametrize("allows_tf32", [False, True])
def test_a_modest_error_counts_once_an_op_has_magnified_it(allows_tf32, products):
    products.allow_tf32 = allows_tf32
    positions, rates = torch.arange(9000.0, 9032)[:, None], torch.linspace(0.1, 1, 32)[None]

    def turned(h):
        with bf16(False):
            angles = positions @ rates
        return h * (1 + angles.cos() / 10)

    model = Around(turned)
    step = stepping(model, lambda x, y: functional.cross_entropy(model(x), y))
    with amp_regress.watch(model) as watch:
        for batch in classes(2):
            step(batch)
    assert watch.gradient_error < 0.2
    assert [each.code for each in watch.findings] == ["angles = positions @ rates"] * allows_tf32


@pytest.mark.parametrize(
    ("dtype", "is_replaced", "is_fault"),
    [(BF16, False, True), (BF16, True, False), (torch.float32, False, False)],
)
def test_an_infinity_that_an_initialiser_clamps_into_the_weights(dtype, is_replaced, is_fault):
    model = nn.Linear(128, 128).to("cuda", dtype)
    checkpoint = copy.deepcopy(model.state_dict())
    with amp_regress.watch(model) as watch, torch.no_grad():
        model.weight.uniform_(-1, 1).erfinv_().mul_(0.03).clamp_(-2, 2)
        assert (model.weight.abs().max() == 2) == (dtype == BF16)
        if is_replaced:
            model.load_state_dict(checkpoint)
        model(torch.randn(4, 128, dtype=dtype))
    assert (watch.first_fault and watch.first_fault.op) == ("aten::erfinv_" if is_fault else None)


def test_a_large_frozen_weight_is_widened_by_slices_in_both_passes():
    """It has more than the 4 Mi values of a slice, and a short last one."""
    model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 9000, bias=False)).bfloat16()
    model[1].requires_grad_(False)
    x, weights = torch.randn(4, 8).bfloat16(), torch.randn(4, 9000).bfloat16().float()
    exact = copy.deepcopy(model).float()
    (exact(x.float()) * weights).pow(2).sum().backward()
    with amp_regress.watch(model) as watch:
        (model(x).float() * weights).pow(2).sum().backward()
    ours, wanted = (
        torch.cat([each.grad.float().flatten() for each in one[0].parameters()])
        for one in (model, exact)
    )
    expected = float((ours - wanted).norm() / wanted.norm())
    assert watch.gradient_error == pytest.approx(expected, rel=0.01)


def test_the_harm_of_a_hidden_overflow_is_not_blamed_on_rounding():
    model = Around(lambda h: h * torch.rsqrt((h * h).mean(-1, keepdim=True)))
    loss_of = lambda x, y: functional.cross_entropy(model(150 * x), y)  # noqa: E731
    step = stepping(model, loss_of, dtype=torch.float16)
    with amp_regress.watch(model) as watch:
        for batch in classes(4):
            step(batch)
    assert (watch.first_fault.op, watch.findings) == ("aten::mul", [])
