"""`compare` follows the twins through a Triton kernel."""

import pytest
import torch

import amp_regress

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402


@triton.jit
def normalise_rows(source, target, eps, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    x = tl.load(source + places).to(tl.float32)
    tl.store(target + places, x * tl.rsqrt(tl.sum(x * x) / width + eps))


def fused(x, eps):
    result = torch.empty_like(x)
    normalise_rows[(len(x),)](x, result, eps, x.size(1))
    return result


def reference(x):
    return x * (x * x).mean(-1, keepdim=True).add(1e-6).rsqrt()


@pytest.mark.parametrize(("eps", "verdict"), [(1e-6, "rounding"), (1e-3, "different")])
def test_an_epsilon_that_moves_less_than_one_rounding(eps, verdict):
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        x = torch.randn(16, 64, device="cuda").bfloat16()
        found = amp_regress.compare(reference, lambda x: fused(x, eps), x)
    assert found.verdict == verdict, found
