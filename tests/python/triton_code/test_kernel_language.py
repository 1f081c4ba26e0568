"""Triton's operations give what PyTorch's do, with the card's roundings."""

import math

import pytest
import torch

from amp_regress import UnsupportedError, emulate

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402


@pytest.fixture(autouse=True)
def _on_an_h100():
    with emulate("h100"):
        torch.manual_seed(0)
        yield


@triton.jit
def apply(source, target, function: tl.constexpr, size: tl.constexpr):
    places = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(target + places, function(tl.load(source + places)))


def by_rows(function, x, dtype=None):
    result = torch.empty_like(x, dtype=dtype)
    apply[(len(x),)](x, result, function, x.shape[1])
    return result


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@triton.jit
def unchanged(x):
    return x


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_a_cast_rounds_to_the_nearest_even(dtype):
    x = (torch.arange(-2048, 2048) / 256).cuda().view(4, -1)  # With many ties.
    assert same_bits(by_rows(unchanged, x, dtype), x.to(dtype))
    assert torch.equal(by_rows(unchanged, x.to(dtype), torch.float32), x.to(dtype).float())


def test_a_cast_to_fp8_saturates():
    x = torch.tensor([[1e6, -math.inf]], device="cuda")
    assert by_rows(unchanged, x, torch.float8_e4m3fn).tolist() == [[448, -448]]
    assert by_rows(unchanged, x, torch.float8_e5m2).tolist() == [[57344, -57344]]


@triton.jit
def truncated(x):
    return x.to(tl.float16, fp_downcast_rounding="rtz")


def test_a_cast_can_round_toward_zero():
    x = torch.tensor([[2049.9, -2051.9, 1e6, 3.0]], device="cuda")
    assert by_rows(truncated, x).tolist() == [[2048, -2050, 65504, 3]]


def test_a_cast_to_an_integer_saturates():
    x = torch.tensor([[-2.7, 1e20, -math.inf, math.nan]], device="cuda")
    assert by_rows(unchanged, x, torch.int32).tolist() == [[-2, 2**31 - 1, -(2**31), 0]]


@triton.jit
def square_less_one(x):
    return x * x - 1


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_fused_product_is_not_rounded(is_fused):
    x = torch.rand(1, 64, device="cuda").bfloat16() + 1
    apply[(1,)](x, y := torch.empty_like(x), square_less_one, 64, enable_fp_fusion=is_fused)
    fused, apart = (x.float() ** 2 - 1).bfloat16(), x * x - 1
    assert not torch.equal(fused, apart)
    assert torch.equal(y, fused if is_fused else apart)


@triton.jit
def integer_rules(x):
    halved = (x.to(tl.uint32, bitcast=True) >> 28).to(tl.int32)
    return x // 3 * 1000 + x % 3 * 100 + halved + (x.to(tl.int8) < 0) * 10000


def test_integers_follow_c():
    x = torch.tensor([[-7, 7, 200, 0]], device="cuda", dtype=torch.int32)
    assert by_rows(integer_rules, x).tolist() == [[7915, 2100, 76200, 0]]


@triton.jit
def mathematics(x):
    return (
        libdevice.tanh(x)
        + libdevice.pow(tl.abs(x), 1.5)
        + libdevice.fast_expf(x)
        + libdevice.round(x)
        + libdevice.isnan(x)
        + tl.erf(x)
        + tl.sigmoid(x)
        + tl.clamp(x, -0.5, 0.5)
    )


def test_libdevice_and_math():
    x = torch.randn(2, 16, device="cuda")
    expected = x.tanh() + x.abs() ** 1.5 + x.exp() + x.round() + x.erf() + x.sigmoid()
    torch.testing.assert_close(by_rows(mathematics, x), expected + x.clamp(-0.5, 0.5))


@triton.jit
def product(a, b):
    return a * b


@triton.jit
def scans(x):
    return tl.cumsum(x, 0, reverse=True) + tl.associative_scan(x, 0, product) + tl.argmax(x, 0)


@triton.jit
def sorted_and_flipped(x):
    return tl.flip(tl.sort(x), 0)


@triton.jit
def less_its_maximum(x):
    return x - tl.max(x, 0)


def test_scans_and_reductions():
    x = torch.randn(3, 16, device="cuda")
    expected = x.flip(1).cumsum(1).flip(1) + x.cumprod(1) + x.argmax(1, keepdim=True)
    torch.testing.assert_close(by_rows(scans, x), expected)
    assert torch.equal(by_rows(sorted_and_flipped, x), x.sort(descending=True).values)
    with_nan = torch.tensor([[1, math.nan, 3, 2]], device="cuda")
    assert by_rows(less_its_maximum, with_nan).nan_to_num(9).tolist() == [[-2, 9, 0, -1]]


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def total(x):
    return tl.reduce(x, 0, add)


def test_a_16_bit_sum_rounds_at_each_addition():
    x = torch.tensor([[60000, 60000, -60000, -50000]], device="cuda").half()
    assert x.sum().isfinite()
    assert not by_rows(total, x).isfinite().any()


@triton.jit
def moved(x):
    even, odd = tl.split(tl.reshape(tl.trans(tl.reshape(x, (2, 8))), (8, 2)))
    mixed = tl.reshape(tl.join(odd, even), (16,))
    return tl.gather(mixed, 15 - tl.arange(0, 16), 0) + tl.histogram(x.to(tl.int32) // 2, 16)


def test_elements_move():
    x = torch.arange(16.0, device="cuda")[None]
    expected = x.view(2, 8).T.flip(1).flatten().flip(0) + 2 * (x[0] < 8)
    assert torch.equal(by_rows(moved, x)[0], expected)


@triton.jit
def matmul(a, b, c, depth, precision: tl.constexpr, step: tl.constexpr):
    rows, inner = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, step)
    sums = tl.zeros((32, 32), c.dtype.element_ty)
    for start in range(0, depth, step):
        left = tl.load(a + rows[:, None] * depth + start + inner)
        right = tl.load(b + (start + inner[:, None]) * 32 + tl.arange(0, 32))
        sums = tl.dot(left, right, sums, input_precision=precision, out_dtype=sums.dtype)
    tl.store(c + rows[:, None] * 32 + tl.arange(0, 32), sums)


def multiplied(a, b, precision=None, dtype=torch.float32):
    c = torch.empty(len(a), 32, device="cuda", dtype=dtype)
    matmul[(len(a) // 32,)](a, b, c, len(b), precision, 32)
    return c


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_a_running_sum_goes_through_the_tensor_cores(gpu):
    with emulate(gpu):
        a, b = torch.randn(64, 256).cuda().bfloat16(), torch.randn(256, 32).cuda().bfloat16()
        assert torch.equal(multiplied(a, b), torch.mm(a, b, out_dtype=torch.float32))
        assert not torch.equal(multiplied(a, b), a.float() @ b.float())


def test_fp32_is_cut_to_tf32_by_default():
    a, b = torch.full((32, 32), 1 + 2**-10 - 2**-20).cuda(), torch.eye(32).cuda()
    assert multiplied(a, b).unique().tolist() == [1]
    assert torch.equal(multiplied(a, b, "ieee"), a)
    with emulate("t4"):
        assert torch.equal(multiplied(a, b), a)


@pytest.mark.parametrize(
    ("precision", "error"), [("tf32x3", 1e-6), ("bf16x3", 1e-4), ("bf16x6", 1e-6)]
)
def test_split_products_come_close_to_fp32(precision, error):
    a, b = torch.randn(32, 64).cuda(), torch.randn(64, 32).cuda()
    assert (multiplied(a, b, precision) - a @ b).norm() < error * (a @ b).norm()


def test_products_of_fp8_and_int8():
    a, b = torch.randn(32, 128).cuda(), torch.randn(128, 32).cuda()
    a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones(()).cuda()
    fast = torch._scaled_mm(
        a8, b8.T.contiguous().T, one, one, out_dtype=torch.float32, use_fast_accum=True
    )
    assert torch.equal(multiplied(a8, b8), fast)
    a, b = (30 * a).char(), (30 * b).char()
    assert torch.equal(multiplied(a, b, dtype=torch.int32).float(), a.float() @ b.float())


@triton.jit
def draw(uniform, normal, words, seed):
    places = tl.arange(0, 4096)
    tl.store(uniform + places, tl.rand(seed, places))
    tl.store(normal + places, tl.randn(seed, places))
    tl.store(words + places, tl.randint(seed, places))


def test_random_numbers_are_philox():
    uniform, normal = torch.empty(2, 4096, device="cuda")
    draw[(1,)](uniform, normal, words := torch.empty(4096, device="cuda", dtype=torch.int32), 0)
    assert words[0] == 0x6627E8D5  # Random123's known answer for a key and a counter of 0.
    assert abs(uniform.mean() - 0.5) < 0.02
    assert abs(normal.std() - 1) < 0.05


@triton.jit
def softplus(x):
    code: tl.constexpr = (
        "{ .reg .pred p; setp.gt.f32 p, $1, 15.; @p mov.f32 $0, $1; @!p ex2.approx.ftz.f32 $0, $1;"
        "@!p add.f32 $0, $0, 0f3F800000; @!p lg2.approx.f32 $0, $0; }"
    )
    return tl.inline_asm_elementwise(code, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def shuffled(x):
    code: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;"
    return tl.inline_asm_elementwise(code, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def bessel(x):
    return libdevice.yn(tl.full(x.shape, 2, tl.int32), x)


def test_plain_assembly_runs():
    x = torch.tensor([[-3, 0, 4, 200.0]], device="cuda")
    expected = torch.nn.functional.softplus(x, beta=math.log(2))
    torch.testing.assert_close(by_rows(softplus, x), expected)


@pytest.mark.parametrize(
    ("function", "named"), [(shuffled, "shfl.sync.bfly"), (bessel, "__nv_ynf")]
)
def test_what_is_not_implemented_is_named(function, named):
    message = rf"language.py:\d+: test_kernel_language.py's Triton kernel apply uses .*{named}"
    with pytest.raises(UnsupportedError, match=message):
        by_rows(function, torch.ones(1, 32, device="cuda"))
