"""Work that is no model's forward pass, and gradients that no parameter gets."""

import pytest
import torch
from reported_loops import BF16, perceptron
from torch import nn

import amp_regress


def lines_and_kinds(answer):
    return [(each["line"], each["kind"]) for each in answer["findings"]]


@pytest.mark.parametrize(("ridge", "status"), [(1e-4, 1), (10, 0)])
def test_a_solver_in_tf32_is_measured(project, ridge, status):
    project.write(
        "ridge.py",
        f"""
        import torch
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_tf32 = True
        x = torch.randn(64, 2).cuda()
        halves = x.square().sum(1, keepdim=True) / 2
        kernel = (x @ x.T - halves - halves.T).clamp(max=0).exp()
        torch.linalg.solve(kernel + {ridge} * torch.eye(64).cuda(), torch.randn(64, 4).cuda())
        """,
    )
    result = project.run("ridge.py", status)
    assert "1 forward pass in tf32" in result.stderr
    assert (result.answer["measured"]["output_error"] > 0.1) == bool(status)
    assert lines_and_kinds(result.answer) == [(7, "cancellation")] * status


@pytest.mark.parametrize(("dtype", "status"), [("bfloat16", 1), ("float16", 0)])
def test_a_lookup_by_value_needs_no_model_and_no_product(project, dtype, status):
    project.write(
        "lookup.py",
        f"""
        import torch
        times = torch.arange(1, 401, device="cuda").log().to(torch.{dtype})
        (times[:, None] - times).abs().argmin(1)
        """,
    )
    result = project.run("lookup.py", status)
    assert [line for line, _ in lines_and_kinds(result.answer)] == [3] * status
    assert not result.answer["not_checked"]


def test_a_script_that_only_builds_its_model_is_not_healthy(project):
    project.write(
        "build.py",
        """
        import torch
        model = torch.nn.Linear(8, 8).cuda().bfloat16()
        table = torch.rand(8, device="cuda").bfloat16() * model.bias.detach()
        optimizer = torch.optim.SGD(model.parameters())
        """,
    )
    assert "nothing to check" in project.run("build.py", 2).stderr


@pytest.fixture
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize(("dtype", "count"), [(BF16, 1), (torch.float32, 0)])
def test_a_recurrence_after_the_model_is_judged_by_its_end(dtype, count):
    model = nn.Linear(16, 64).cuda()
    with amp_regress.watch(model) as watch, torch.no_grad():
        drive, state = 0.003 * model(torch.randn(16)).abs(), torch.zeros(64, dtype=dtype)
        for _ in range(450):
            state.copy_(state.float() * 0.999 + drive)
    assert len(watch.findings) == count


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize("way", ["backward", "grad"])
@pytest.mark.parametrize(("rate", "count"), [(200, 1), (1, 0)])
def test_the_gradient_of_an_input_is_measured(way, rate, count):
    model = perceptron().cuda().requires_grad_(False)
    image = torch.randn(4, 8, 16, requires_grad=True)
    with amp_regress.watch(model) as watch:
        loss = model((rate * image.to(BF16)).sin().float()).square().sum()
        if way == "grad":
            image.detach() - torch.autograd.grad(loss, image)[0]
        else:
            loss.backward()
    assert (watch.gradient_error > 0.1) == bool(count)
    assert len(watch.findings) == count


@pytest.mark.usefixtures("_on_an_a100")
def test_a_custom_backward_has_lines_of_its_own():
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            shifted = (gradient + 100).to(BF16)
            return shifted.float() - 100

    model = nn.Linear(16, 16).cuda()
    with amp_regress.watch(model) as watch:
        Identity.apply(model(torch.randn(32, 16))).sin().sum().backward()
    assert [each.code for each in watch.findings] == ["shifted = (gradient + 100).to(BF16)"]


def test_a_reference_run_in_fp32_does_not_clear_a_line(project):
    project.write(
        "compare.py",
        """
        import torch
        torch.manual_seed(0)
        x = torch.randn(64, 8, device="cuda", requires_grad=True)
        (200 * x).bfloat16().sin().sum().backward()
        (200 * x).sin().bfloat16().sum().mul(0.3).backward()
        """,
    )
    assert [line for line, _ in lines_and_kinds(project.run("compare.py", 1).answer)] == [5]


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize(("size", "count"), [(0.05, 1), (5, 0)])
@pytest.mark.parametrize(
    "normalise",
    [
        lambda x, eps: x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt().to(BF16),
        lambda x, eps: x * x.square().mean(-1, keepdim=True).clamp(min=eps).rsqrt(),
        lambda x, eps: nn.functional.layer_norm(x, [32], eps=eps),
    ],
    ids=["add", "clamp", "argument"],
)
def test_the_shadow_takes_the_eps_of_fp32(normalise, size, count):
    class Norm(nn.Linear):
        def forward(self, x):
            return super().forward(normalise(x, torch.finfo(x.dtype).eps))

    model = Norm(32, 32, bias=False).cuda().to(BF16)
    with amp_regress.watch(model) as watch, torch.no_grad():
        model(size * torch.randn(4, 8, 32, dtype=BF16))
    assert ["bf16's own eps" in each.text for each in watch.findings] == [True] * count


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize(("is_added_back", "count"), [(False, 1), (True, 0)])
def test_only_what_the_code_ends_up_with_counts(is_added_back, count):
    model = nn.Linear(16, 64).cuda()
    with amp_regress.watch(model) as watch, torch.no_grad():
        sample = model(torch.randn(8, 16))
        correction = (1.003 * sample).to(BF16) - sample
        (sample + correction if is_added_back else correction).mean()
    assert len(watch.findings) == count


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize(("is_evaluation", "count"), [(True, 1), (False, 0)])
def test_a_metric_counts_in_an_evaluation_and_not_in_the_log_of_a_step(is_evaluation, count):
    model = nn.Linear(16, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters())

    @torch.no_grad()
    def variance_of(predictions):
        return (predictions.half() * 5e-5).square().float().sum()

    with amp_regress.watch(model) as watch:
        for x in torch.randn(3, 256, 16):
            predictions = model(x)
            if not is_evaluation:
                variance_of(predictions)
            predictions.sum().backward()
            optimizer.step()
        if is_evaluation:
            variance_of(torch.no_grad()(model)(x))
    assert len(watch.findings) == count


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize(("frames", "kinds"), [(3000, ["merged_values"]), (100, [])])
def test_positions_that_take_the_dtype_of_their_offsets(frames, kinds):
    model = nn.Linear(16, 64).cuda().to(BF16)
    with amp_regress.watch(model) as watch, torch.no_grad():
        torch.randint(frames, (64,)) + model(torch.randn(16, dtype=BF16)).sigmoid()
    assert [each.kind for each in watch.findings] == kinds


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize(
    "result_of",
    [
        lambda scores: scores - torch.randint(2000, (64,)),
        lambda scores: (scores + torch.randint(2, (64,)) * -10000).softmax(0),
        lambda _: (100 * (torch.arange(64) / 64 + 0.5 / 64)).sin(),
    ],
    ids=["counts as targets", "a mask of integers", "half a pixel"],
)
def test_what_only_looks_like_positions_or_an_eps(result_of):
    model = nn.Linear(16, 64).cuda().to(BF16)
    with amp_regress.watch(model) as watch, torch.no_grad():
        result_of(model(torch.randn(16, dtype=BF16)))
    assert not watch.findings


@pytest.mark.usefixtures("_on_an_a100")
@pytest.mark.parametrize(
    ("largest", "dtype", "count"),
    [(255.999, torch.uint8, 1), (32767, torch.int16, 1), (255, torch.uint8, 0)],
)
def test_values_that_round_past_the_end_of_their_integer_type(largest, dtype, count):
    model = nn.Linear(16, 64).cuda().half()
    with amp_regress.watch(model) as watch, torch.no_grad():
        values = model(3 * torch.randn(8, 16).half()).clamp(0, 1)
        levels = values * largest
        levels.to(dtype)
    assert [each.code for each in watch.findings] == ["levels = values * largest"] * count
