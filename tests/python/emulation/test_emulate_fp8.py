"""torch._scaled_mm and its relatives under emulation: their sums, their scales, their refusals."""

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

from amp_regress import emulate

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
FP8_GPUS = ["ada", "h100", "b200"]
IS_SINCE_2_14 = torch.__version__ >= (2, 14)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def operands(m=32, k=256, n=48, dtypes=(E4M3, E4M3)):
    return torch.randn(m, k).to(dtypes[0]), torch.randn(n, k).to(dtypes[1]).t()


def scales(*shape):
    return torch.rand(shape) + 0.5


def assert_near(result, a, b):
    """Within what 13 bits and a bf16 result allow, and far within what a wrong scale gives."""
    exact = a.double() @ b.double()
    assert result.shape == exact.shape
    assert (result.double() - exact).norm() < 0.004 * exact.norm()


def unit_product(a, b, **options):
    one = torch.ones(())
    return torch._scaled_mm(a, b, one, one, **{"out_dtype": torch.float32} | options)


@pytest.mark.parametrize(("gpu", "fast_sum"), [("ada", 16384), ("h100", 16384), ("b200", 20000)])
def test_fast_accumulation_loses_a_long_sum_before_blackwell(gpu, fast_sum):
    ones = torch.ones(16, 20000).to(E4M3)
    with emulate(gpu) as emulation:
        assert unit_product(ones, ones.t(), use_fast_accum=True).unique().tolist() == [fast_sum]
        assert unit_product(ones, ones.t()).unique().tolist() == [20000]
    assert not emulation.unemulated_ops


def by_the_rule(a, b, block, bits):
    """One dot product of e5m2 and e4m3 values with short sums, written out step by step."""
    total = 0.0
    for x, y in zip(a.double().split(block), b.double().split(block), strict=True):
        exponents = x.abs().log2().floor().clamp(min=-14) + y.abs().log2().floor().clamp(min=-6)
        terms = torch.cat([x * y, torch.tensor([total], dtype=torch.double)])
        largest = torch.cat([exponents, terms[-1:].abs().log2().floor()])[terms != 0].max()
        unit = 2 ** (largest - bits)
        exact = (terms / unit).trunc().sum() * unit
        last_place = 2 ** (exact.abs().log2().floor() - bits)
        total = float((exact / last_place).trunc() * last_place) if exact else 0.0
    return total


@pytest.mark.parametrize(("gpu", "block"), [("ada", 16), ("h100", 32)])
def test_a_product_has_the_bits_of_the_rule(gpu, block):
    a, b = operands(2, 304, 16, (E5M2, E4M3))
    with emulate(gpu):
        fast, promoted = (unit_product(a, b, use_fast_accum=x).cpu() for x in (True, False))
    for column in range(16):
        x, y = a[1].float(), b[:, column].float()
        assert fast[1, column] == by_the_rule(x, y, block, 13)
        parts = [
            by_the_rule(*pair, block, 13) for pair in zip(x.split(128), y.split(128), strict=True)
        ]
        assert promoted[1, column] == sum(map(torch.tensor, parts))


@pytest.mark.parametrize("gpu", FP8_GPUS)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("shapes", [((), ()), ((32, 1), (1, 48))], ids=["tensor", "row"])
def test_scales_and_bias(gpu, dtype, shapes):
    a, b = operands(dtypes=(E5M2, E4M3))
    scale_a, scale_b = (scales(*shape) for shape in shapes)
    recipe = ScalingType.RowWise if shapes[0] else ScalingType.TensorWise
    bias = 10 * torch.randn(48, dtype=dtype)
    with emulate(gpu):
        result = torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=dtype)
        again = functional.scaled_mm(
            a, b, scale_a, recipe, scale_b, recipe, bias=bias, output_dtype=dtype
        )
        into = torch._scaled_mm(a, b, scale_a, scale_b, bias, out=torch.empty(0, dtype=dtype))
    assert result.dtype == dtype
    assert torch.equal(result, again)
    assert torch.equal(result, into)
    assert_near(result.double() - bias, a.float() * scale_a, b.float() * scale_b)


@pytest.mark.parametrize(("rows_a", "rows_b"), [(1, 1), (1, 128), (128, 1)])
def test_hopper_has_scales_for_blocks_of_128(rows_a, rows_b):
    a, b = operands(256, 512, 256)

    def of_blocks(rows):
        scale = scales(4, 256).t() if rows == 1 else scales(2, 4)
        spread = scale.repeat_interleave(rows, 0).repeat_interleave(128, 1)
        if rows == 1:
            return scale, spread, (scale, ScalingType.BlockWise1x128)
        return scale, spread, (scale.t(), ScalingType.BlockWise128x128)

    (scale_a, spread_a, told_a), (scale_b, spread_b, told_b) = map(of_blocks, (rows_a, rows_b))
    with emulate("h100"):
        result = torch._scaled_mm(a, b, scale_a, scale_b.t(), out_dtype=BF16)
        assert torch.equal(result, functional.scaled_mm(a, b, *told_a, *told_b))
    assert_near(result, a.float() * spread_a, b.float() * spread_b.t())
    with (
        emulate("b200"),
        pytest.raises(NotImplementedError, match="only supported in CUDA for SM90"),
    ):
        functional.scaled_mm(a, b, *told_a, *told_b)


def test_blackwell_has_scales_for_blocks_of_32():
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    a, b = operands(160, 192, 48)
    powers = [2.0 ** torch.randint(-8, 8, (rows, 6)) for rows in (160, 48)]
    scale_a, scale_b = (to_blocked(each.to(torch.float8_e8m0fnu)) for each in powers)
    recipe, swizzle = ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4
    with emulate("b200"):
        result = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16)
        again = functional.scaled_mm(a, b, scale_a, recipe, scale_b, recipe, swizzle, swizzle)
    assert torch.equal(result, again)
    spread_a, spread_b = (each.repeat_interleave(32, 1) for each in powers)
    assert_near(result, a.float() * spread_a, b.float() * spread_b.t())
    with emulate("h100"), pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
        torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16)


def test_an_fp8_result_saturates_and_takes_its_scale_as_the_release_does():
    ones = torch.ones(16, 512).to(E4M3)
    with emulate("h100"):
        plain = unit_product(ones, ones.t(), out_dtype=None)
        halved = unit_product(ones, ones.t(), out_dtype=E4M3, scale_result=torch.tensor(0.5))
    assert (plain.dtype, plain.float().unique().tolist()) == (E4M3, [448])
    assert halved.float().unique().tolist() == [256 if IS_SINCE_2_14 else 448]


def test_a_cast_overflows_as_the_release_does():
    with emulate("h100"):
        e4m3, e5m2 = (torch.tensor(1e5).cuda().to(each).float() for each in (E4M3, E5M2))
    assert e4m3 == 448 if torch.__version__ >= (2, 13) else e4m3.isnan()
    assert e5m2.isinf()


def test_a_nan_reaches_its_row_and_empty_products_are_zero():
    a, b = operands()
    a.view(torch.uint8)[3, 100] = 0x7F
    with emulate("h100"):
        assert unit_product(a, b).isnan().sum(1).tolist() == [48 * (row == 3) for row in range(32)]
        assert unit_product(a[:, :0], b[:0]).count_nonzero() == 0


@pytest.mark.parametrize("gpu", ["a100", "t4", "v100", "gtx1660"])
def test_an_older_card_refuses(gpu):
    with emulate(gpu), pytest.raises(RuntimeError, match=r"compute capability >= 9\.0 or 8\.9"):
        unit_product(*operands())


def by_rows(a, b, dtype=BF16):
    return torch._scaled_mm(a, b, scales(len(a), 1), scales(1, b.shape[1]), out_dtype=dtype)


REFUSED = {
    "two Float8_e5m2": lambda a, b: unit_product(a.to(E5M2), b.to(E5M2)),
    "cannot be multiplied": lambda a, b: unit_product(a, b[:128]),
    "mat1 to be divisible by 16": lambda a, b: unit_product(a[:, :40], b[:40]),
    r"mat2 shape \(256x40\) must be divisible": lambda a, b: unit_product(a, b[:, :40]),
    "row-major and column-major": lambda a, b: unit_product(a, b.contiguous()),
    "Only multiplication of row": lambda a, b: unit_product(a.t().contiguous().t(), b),
    "aligned to 16 bytes": lambda a, b: unit_product(a[:, 8:136], b[:128]),
    "leading dimension": lambda a, b: unit_product(a.new_zeros(32, 264)[:, :256], b),
    "Invalid scaling configuration": lambda a, b: unit_product(a.bfloat16(), b),
    r"scale_a should be \(32, 1\) and scale_b should be \(1, 48\)": lambda a, b: torch._scaled_mm(
        a, b, scales(32), scales(48)
    ),
    r"scale_b.size\(\)=\[\]": lambda a, b: torch._scaled_mm(a, b, scales(32, 1), scales()),
    r"scale_a.dtype\(\)=BFloat16": lambda a, b: torch._scaled_mm(a, b, scales().to(BF16), scales()),
    "Bias is not supported": lambda a, b: unit_product(a, b, bias=scales(48).to(BF16)),
    "Bias must be size 48": lambda a, b: unit_product(a, b, bias=scales(3).to(BF16)),
    "Bias must be BFloat16 to": lambda a, b: unit_product(
        a, b, bias=scales(48).half(), out_dtype=BF16
    ),
    "NOT_SUPPORTED.*a result in": lambda a, b: unit_product(a, b, out_dtype=E5M2),
    "scale_result must be": lambda a, b: unit_product(a, b, scale_result=scales(2)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_call_gets_cudas_refusal(message):
    a, b = operands()
    with emulate("h100"), pytest.raises((RuntimeError, ValueError), match=message):
        REFUSED[message](a, b)


def test_only_hopper_takes_any_row_wise_product():
    a, b = operands(dtypes=(E4M3, E5M2))
    with emulate("h100"):
        assert by_rows(a, b, torch.float32).isfinite().all()
    with emulate("ada"):
        with pytest.raises(RuntimeError, match=r"b.dtype\(\) == at::kFloat8_e4m3fn"):
            by_rows(a, b)
        with pytest.raises(ValueError, match="output types are supported for row-wise"):
            by_rows(a, b, E4M3)


def grouped(form):
    """The arguments of a product in three groups, and each group's own operands and scales."""
    ends = [16, 16, 64]
    cuts = [slice(first, end) for first, end in zip([0, *ends], ends, strict=False)]
    a = torch.randn(*([3] if form[0] == 3 else []), 64, 64).to(E4M3)
    b = torch.randn(*([3] if form[1] == 3 else []), 64, 64).to(E4M3).mT
    if form == (2, 2):
        scale_a, scale_b = scales(3, 64), scales(3, 64)
        parts = [(a[:, cut], b[cut], scale_a[i], scale_b[i]) for i, cut in enumerate(cuts)]
        scale_a, scale_b = scale_a.flatten(), scale_b.flatten()
    else:
        scale_a, scale_b = scales(*a.shape[:-1]), scales(*b.shape[:-1])
        picks = [[cut if rank == 2 else i for rank in form] for i, cut in enumerate(cuts)]
        parts = [(a[i], b.mT[j].mT, scale_a[i], scale_b[j]) for i, j in picks]
    offsets = None if form == (3, 3) else torch.tensor(ends, dtype=torch.int32)
    return (a, b, scale_a, scale_b, offsets), parts


@pytest.mark.parametrize("form", [(2, 2), (2, 3), (3, 2), (3, 3)], ids=str)
def test_a_grouped_product_is_its_groups(form):
    (a, b, scale_a, scale_b, offsets), parts = grouped(form)
    rows = ScalingType.RowWise
    with emulate("h100"):
        result = torch._scaled_grouped_mm(a, b, scale_a, scale_b, offsets)
        again = functional.scaled_grouped_mm(a, b, scale_a, rows, scale_b, rows, offs=offsets)
        alone = [
            torch._scaled_mm(x, y, s[:, None], t[None], out_dtype=BF16) for x, y, s, t in parts
        ]
    expected = torch.stack(alone) if form[0] == form[1] else torch.cat(alone, form.index(2))
    assert torch.equal(result, expected)
    assert torch.equal(again, expected)


def test_a_wrong_grouped_call_gets_cudas_refusal():
    (a, b, scale_a, scale_b, offsets), _ = grouped((2, 3))
    with emulate("ada"), pytest.raises(ValueError, match=r"capability = \[9.0, 10.0\]"):
        torch._scaled_grouped_mm(a, b, scale_a, scale_b, offsets)
    wrong = {
        "Expected mat2 to be transposed": (a, b.contiguous(), scale_a, scale_b, offsets),
        "same length as mat": (a, b, scale_a[:32], scale_b, offsets),
        "Have to provide offsets": (a, b, scale_a, scale_b),
        "Offsets have to be int32": (a, b, scale_a, scale_b, offsets.long()),
        "Float8_e4m3 matrix": (a.to(E5M2), b, scale_a, scale_b, offsets),
        "must lie within 64": (a, b, scale_a, scale_b, offsets * 2),
    }
    for message, arguments in wrong.items():
        with emulate("h100"), pytest.raises((RuntimeError, ValueError), match=message):
            torch._scaled_grouped_mm(*arguments)
