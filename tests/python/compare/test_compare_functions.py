"""`compare` and `assert_equivalent`."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda").to(dtype).requires_grad_()


def rms_norm(x, weight, eps=1e-6):
    return x * (x * x).mean(-1, keepdim=True).add(eps).rsqrt() * weight


def fused_rms_norm(x, weight, eps=1e-6):
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_function_and_its_reference(dtype):
    x, weight = randn(16, 64, dtype=dtype), randn(64, dtype=dtype)
    assert amp_regress.compare(rms_norm, rms_norm, x, weight).verdict == "identical"
    assert amp_regress.compare(rms_norm, fused_rms_norm, x, weight=weight).verdict != "different"
    found = amp_regress.compare(fused_rms_norm, lambda *both: rms_norm(*both, 1e-3), x, weight)
    assert (found.verdict, found.first_difference["phase"]) == ("different", "forward")
    assert x.grad is None


def test_the_assertion_names_the_line():
    x = randn(16, 64)
    amp_regress.assert_equivalent(F.silu, lambda x: x * x.sigmoid(), x)
    with pytest.raises(AssertionError, match=r"test_compare_functions.py:\d+, aten::gelu\(approx"):
        amp_regress.assert_equivalent(F.gelu, lambda x: F.gelu(x, approximate="tanh"), x)


def test_a_wrong_backward_pass():
    def forgets_the_mean(x):
        return x - x.mean(-1, keepdim=True).detach()

    x = randn(16, 64)
    found = amp_regress.compare(lambda x: x - x.mean(-1, keepdim=True), forgets_the_mean, x)
    assert (found.verdict, found.first_difference["phase"]) == ("different", "backward")
    assert amp_regress.compare(torch.sin, lambda x: x.detach().sin(), x).verdict == "different"
    with torch.no_grad():
        assert amp_regress.compare(torch.sin, lambda x: x.detach().sin(), x).verdict == "identical"


def test_rollout_and_trainer_log_probabilities():
    head, tokens = nn.Linear(32, 100).cuda().bfloat16(), torch.randint(100, (4, 10, 1)).cuda()

    def trainer(hidden, temperature=1.0):
        return (head(hidden).float() / temperature).log_softmax(-1).gather(-1, tokens)

    def rollout(hidden):
        each = [head(position).log_softmax(-1) for position in hidden.unbind(1)]
        return torch.stack(each, 1).gather(-1, tokens)

    with torch.no_grad():
        hidden = randn(4, 10, 32)
        assert amp_regress.compare(rollout, trainer, hidden).verdict == "rounding"
        assert (
            amp_regress.compare(rollout, lambda x: trainer(x, 1.001), hidden).verdict == "different"
        )


def test_a_port_with_other_names_and_nothing_left_changed():
    layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 4)
    model = nn.Sequential(*layers).cuda()
    port = nn.Sequential(nn.Identity(), copy.deepcopy(model))
    x, before = torch.randn(8, 16).cuda(), copy.deepcopy(model.state_dict())
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16):
        assert amp_regress.compare(model, port, x).verdict == "identical"
        port[1][1].eps = 1e-3
        assert amp_regress.compare(model, port, x).first_difference["module"] == "1.1"
        nn.init.zeros_(port[1][0].bias)
        assert amp_regress.compare(model, port, x).first_difference["kind"] == "weights"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert all(each.grad is None for each in model.parameters())


def test_a_model_in_bf16_against_itself_in_fp32():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Tanh()).cuda()
    narrow, tokens = copy.deepcopy(model).bfloat16(), torch.randint(50, (4, 8)).cuda()
    assert amp_regress.compare(model, narrow, tokens).verdict == "rounding"


def test_a_kernel_that_cannot_be_seen_is_held_to_a_few_roundings():
    def kernel(x, factor=1.0):
        result = torch.empty_like(x)
        result.numpy()[:] = np.exp(x.numpy().astype("float32")) * factor
        return result

    x = torch.randn(16, 64).half()
    assert amp_regress.compare(torch.exp, kernel, x).verdict != "different"
    assert amp_regress.compare(torch.exp, lambda x: kernel(x, 1.05), x).verdict == "different"


def test_rows_in_another_order_other_shapes_and_nans():
    x = randn(16, 64).detach()
    for other in (lambda x: x.flip(0), lambda x: x[:8], lambda x: x.log().exp(), lambda x: (x, x)):
        assert amp_regress.compare(torch.clone, other, x).verdict == "different"


def test_gradients_that_change_places_or_are_not_finite():
    class Swapped(torch.autograd.Function):
        @staticmethod
        def forward(context, a, b):
            context.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(context, gradient):
            return tuple(gradient * each for each in context.saved_tensors)

    a, b = (x.requires_grad_() for x in torch.randn(2, 8, 16).cuda())
    assert amp_regress.compare(torch.mul, Swapped.apply, a, b).verdict == "different"
    with_a_row_of_zeros = a * torch.arange(8).cuda()[:, None]
    found = amp_regress.compare(
        lambda x: x.norm(dim=-1), lambda x: x.square().sum(-1).sqrt(), with_a_row_of_zeros
    )
    assert "is not finite in B" in found.first_difference["text"]


def test_sums_of_log_probabilities_are_not_taken_for_masks():
    each = -3 - torch.rand(4, 2000).cuda()
    found = amp_regress.compare(lambda x: x.sum(-1), lambda x: x[:, 1:].sum(-1), each)
    assert found.verdict == "different"
    masks = [lambda x, low=low: x.masked_fill(x < -3.5, low) for low in (-1e4, -torch.inf)]
    assert amp_regress.compare(*masks, each).verdict == "rounding"


def test_an_input_that_is_written_to_is_a_copy():
    x = torch.ones(4, 4).cuda()
    assert amp_regress.compare(lambda x: x.mul_(2), lambda x: x * 2, x).verdict == "identical"
    assert x.max() == 1


def test_bad_calls():
    with pytest.raises(TypeError, match="two functions or modules, not Tensor"):
        amp_regress.compare(torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match="returned no tensor"):
        amp_regress.compare(len, len, torch.ones(2))
    with pytest.raises(TypeError, match="look at its verdict"):
        assert amp_regress.compare(torch.sin, torch.sin, torch.ones(2))
