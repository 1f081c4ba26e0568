"""Attention takes the backend that PyTorch picks on the card, with that backend's behaviour."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as attention

import amp_regress
from amp_regress import emulate

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN, MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH
FUSED = [FLASH, EFFICIENT, CUDNN]
HOPPERS_FIRST = CUDNN if torch.__version__ >= "2.11" else None


def heads(dtype=torch.half, tokens=16, width=16, count=2):
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(3, 2, tokens, count, width, generator=generator).to("cuda", dtype)
    return [each.transpose(1, 2).clone().requires_grad_() for each in drawn]


def with_gradients(function, inputs):
    output = function(*inputs)
    above = torch.arange(output.numel()).view(output.shape).cos().bfloat16().to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, above)


def assert_near(results, expected, tolerance=2e-3):
    for result, exact in zip(results, expected, strict=True):
        assert (result.double() - exact).norm() <= tolerance * exact.norm()


def in_fp64(inputs):
    return [each.detach().double().requires_grad_() for each in inputs]


@pytest.mark.parametrize(
    ("gpu", "shape", "has_mask", "expected"),
    [
        ("a100", {}, False, FLASH),
        ("a100", {}, True, EFFICIENT),
        ("a100", {"dtype": torch.float}, False, EFFICIENT),
        ("a100", {"width": 12}, True, MATH),
        ("a100", {"width": 264}, False, EFFICIENT),
        ("ada", {"width": 200}, False, EFFICIENT),
        ("t4", {}, False, EFFICIENT),
        ("t4", {"dtype": torch.bfloat16}, False, MATH),
        ("h100", {}, False, HOPPERS_FIRST or FLASH),
        ("h100", {}, True, HOPPERS_FIRST or EFFICIENT),
    ],
)
def test_the_card_dtype_and_mask_decide_the_backend(gpu, shape, has_mask, expected):
    with emulate(gpu):
        inputs, mask = heads(**shape), torch.ones(16, 16).bool() if has_mask else None
        assert torch._fused_sdp_choice(*inputs, mask) == int(expected)
        node = attention(*inputs, mask).grad_fn.name().lower()
    assert (
        ("attention" not in node)
        if expected == MATH
        else expected.name.split("_")[0].lower() in node
    )


@pytest.mark.parametrize(
    ("gpu", "backend", "dtype", "mask", "cause"),
    [
        ("t4", FLASH, torch.half, None, "compute capability 8.0"),
        ("a100", FLASH, torch.float, None, "fp16 or bf16"),
        ("a100", FLASH, torch.half, torch.bool, "no attn_mask"),
        ("a100", EFFICIENT, torch.half, torch.float, "invalid dtype for bias"),
        ("a100", MATH, torch.half, torch.bool, "is_causal"),
    ],
)
def test_a_backend_refuses_what_it_refuses_on_cuda(gpu, backend, dtype, mask, cause):
    with emulate(gpu), sdpa_kernel(backend), pytest.raises(RuntimeError, match=cause):
        attention(*heads(dtype), mask and torch.ones(16, 16, dtype=mask), is_causal=True)


def test_the_queries_about_backends_answer_for_the_card():
    for gpu in "t4", "a100":
        with emulate(gpu):
            asked = torch.backends.cuda.SDPAParams(*heads(), None, 0.0, False, False)
            assert torch.backends.cuda.can_use_flash_attention(asked) == (gpu == "a100")
            assert torch.backends.cuda.can_use_efficient_attention(asked)


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("is_causal", [False, True])
def test_several_tiles_are_near_fp64_and_keep_the_layout(backend, is_causal):
    def attend(*x):
        return attention(*x, is_causal=is_causal)

    with emulate("a100"), sdpa_kernel(backend):
        inputs = heads(tokens=150)
        results = with_gradients(attend, inputs)
    assert_near(results, with_gradients(attend, in_fp64(inputs)))
    assert results[0].transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_a_causal_mask_may_align_with_the_last_key(dtype):
    with emulate("a100"):
        q, k, v = heads(dtype)
        inputs = [q[:, :, :5], k, v]
        results = with_gradients(lambda *x: attention(*x, causal_lower_right(5, 16)), inputs)
    mask = torch.ones(5, 16).tril(11).bool()
    assert_near(results, with_gradients(lambda *x: attention(*x, mask), in_fp64(inputs)))


@pytest.mark.parametrize(("backend", "high_key"), [(FLASH, 0), (EFFICIENT, 255), (CUDNN, 255)])
def test_a_weight_is_rounded_against_the_maximum_so_far(backend, high_key):
    """In fp16, e^-18 is 0. It counts only where its tile comes before that of the highest score."""
    for place in 0, 255:
        q, k, v = torch.zeros(3, 1, 1, 256, 8, dtype=torch.half)
        q[..., 0], k[..., 0] = 1, -1000
        k[..., place, 0], k[..., 255 - place, 0], v[..., 255 - place, 0] = 18, 0, 2**15
        with emulate("a100"), sdpa_kernel(backend):
            output = attention(q, k, v, scale=1.0)[0, 0, 0, 0].item()
        assert output == pytest.approx(2**15 * math.exp(-18) * (place == high_key), rel=1e-3)


@pytest.mark.parametrize("backend", [EFFICIENT, CUDNN, MATH])
def test_a_fully_masked_row_is_zero_unless_cudnn_gets_a_finite_mask(backend):
    mask = torch.ones(16, 16).tril(-1).bool()
    with emulate("h100"), sdpa_kernel(backend), amp_regress.watch(torch.nn.Identity()) as watch:
        inputs = heads()
        output, *gradients = with_gradients(lambda *x: attention(*x, mask), inputs)
        sees_all = backend == CUDNN and torch.__version__ < "2.12"
        expected = attention(*inputs)[:, :, 0] * sees_all
    torch.testing.assert_close(output[:, :, 0], expected, atol=0.01, rtol=0)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert watch.first_fault is None


def test_the_efficient_kernel_takes_the_lowest_bf16_value_for_minus_infinity():
    mask = torch.full((16, 16), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16)
    with emulate("a100"):
        assert not attention(*heads(torch.bfloat16), mask).any()
        with sdpa_kernel(MATH):
            assert attention(*heads(torch.bfloat16), mask).any()


@pytest.mark.parametrize("backend", FUSED)
def test_the_backward_pass_drops_the_same_weights(backend):
    with emulate("a100"), sdpa_kernel(backend):
        inputs, zeros = heads(tokens=72, width=72), torch.zeros(2, 2, 72, 72).half().cuda()
        torch.manual_seed(1)
        kept = attention(zeros, zeros, zeros + torch.eye(72).half(), dropout_p=0.25) != 0
        torch.manual_seed(1)
        results = with_gradients(lambda *x: attention(*x, dropout_p=0.25), inputs)
        offset = torch.cuda.default_generators[0].get_offset()
    assert offset == 4 * (32 if backend == FLASH else 72 * 72)
    assert kept.double().mean() == pytest.approx(0.75, abs=0.01)
    assert len(kept.flatten(0, 2).unique(dim=0)) == 4 * 72

    def exact(q, k, v):
        return ((q @ k.mT / math.sqrt(72)).softmax(-1) * kept / 0.75) @ v

    assert_near(results, with_gradients(exact, in_fp64(inputs)))


def test_math_computes_in_fp32_and_has_every_derivative():
    def penalty(q, k, v):
        output = attention(q, k, v).square().sum()
        return torch.autograd.grad(output, q, create_graph=True)[0]

    with emulate("a100"), sdpa_kernel(MATH):
        inputs = heads()
        assert torch.equal(attention(*inputs), attention(*(x.float() for x in inputs)).half())
        second = with_gradients(penalty, inputs)
        tangent = torch.func.jvp(attention, tuple(inputs), tuple(inputs))
    with sdpa_kernel(MATH):
        exact = tuple(in_fp64(inputs))
        assert_near(second, with_gradients(penalty, exact))
        assert_near(tangent, torch.func.jvp(attention, exact, exact))


def test_a_fused_kernel_has_no_second_derivative():
    with emulate("a100"):
        q, k, v = heads()
        (gradient,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
        with pytest.raises(RuntimeError, match="not implemented"):
            gradient.sum().backward()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("backend", FUSED)
def test_vmap_gives_the_bits_of_a_loop(backend):
    def output(x):
        return attention(x, x, x)

    gradient = torch.func.grad(lambda x: output(x).float().square().sum())
    with emulate("a100"), sdpa_kernel(backend):
        samples = torch.stack(heads()).detach()
        for function in output, gradient:
            looped = torch.stack([function(each) for each in samples])
            assert torch.equal(torch.func.vmap(function)(samples), looped)


def test_what_is_saved_for_backward_is_linear_in_the_length():
    sizes = []
    with (
        emulate("a100"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None),
    ):
        q, k, v = heads(tokens=256)
        attention(q, k, v, dropout_p=0.1, is_causal=True)
    assert max(sizes) == q.numel()


def test_a_backward_pass_after_the_emulation_says_why_it_cannot_run():
    with emulate("a100"):
        loss = attention(*heads()).sum()
    with pytest.raises(RuntimeError, match="backward pass must too"):
        loss.backward()
