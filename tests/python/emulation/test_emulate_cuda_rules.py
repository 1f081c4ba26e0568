"""CUDA's refusals, dtypes, strides and queries. Each expectation is read from PyTorch's source."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp_regress import _core, emulate, emulated_gpus

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def ones(*shape, dtype=torch.half):
    return torch.ones(shape, device="cuda", dtype=dtype)


def unscale_bf16():
    weight, scaler = nn.Parameter(ones(2, dtype=torch.bfloat16)), torch.amp.GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


def step_with_a_transposed_gradient():
    weight = nn.Parameter(ones(2, 3, dtype=torch.float))
    weight.grad = ones(3, 2, dtype=torch.float).T
    torch.optim.AdamW([weight], fused=True).step()


REFUSED = [
    (unscale_bf16, "unscale_cuda\" not implemented for 'BFloat16'"),
    (step_with_a_transposed_gradient, "same dtype, device, and layout"),
    (lambda: nn.LayerNorm(4).cuda()(ones(2, 4)), "expected scalar type Half but found Float"),
    (lambda: nn.GroupNorm(2, 4).cuda()(ones(2, 4)), "expected scalar type Half but found Float"),
    (lambda: nn.BatchNorm1d(4).cuda().bfloat16()(ones(2, 4)), "but found BFloat16"),
    (
        lambda: F.cross_entropy(ones(2, 4), ones(2, dtype=torch.long), ones(4, dtype=torch.float)),
        "expected scalar type Half but found Float",
    ),
    (lambda: ones(2).lerp(ones(2, dtype=torch.bfloat16), 0.5), "expected dtype"),
    (lambda: torch.histc(ones(4)), "not implemented for 'Half'"),
    (lambda: torch.special.erfcx(ones(4)), "not implemented for 'Half'"),
    (lambda: torch.special.bessel_j0(ones(4, dtype=torch.bfloat16)), "for 'BFloat16'"),
    (lambda: torch.fft.rfft(ones(12)), "powers of two"),
    (lambda: torch.fft.irfft2(torch.complex(ones(4, 5), ones(4, 5)), s=(4, 6)), "powers of two"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_what_cuda_refuses_is_refused(call, message):
    with emulate("a100"), pytest.raises(RuntimeError, match=message):
        call()


def test_batch_norm_and_autocast_take_fp32_parameters():
    with emulate("a100"):
        assert nn.BatchNorm1d(4).cuda()(ones(2, 4)).dtype == torch.half
        with torch.autocast("cuda"):
            assert nn.LayerNorm(4).cuda()(ones(2, 4)).dtype == torch.float


def test_atomic_kernels_object_to_deterministic_mode():
    with emulate("a100"):
        pooled = F.adaptive_avg_pool2d(ones(1, 1, 4, 4).requires_grad_(), 2).sum()
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
                pooled.backward()
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore::amp_regress.UnemulatedOpWarning")
@pytest.mark.parametrize(
    "function",
    [
        torch.trace,
        lambda x: F.rrelu(x, 0.25, 0.25, training=True),
        lambda x: F.rrelu(x.clone(), 0.25, 0.25, training=True, inplace=True),
        lambda x: F.multi_margin_loss(x, torch.arange(4)),
        lambda x: F.multilabel_margin_loss(x, torch.tensor([[0, 2, -1, 0]] * 4)),
        lambda x: torch.view_as_real(torch.complex(x, x).exp().sum(0)),
        lambda x: torch.view_as_real(torch.fft.rfft(x)),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2),
        lambda x: torch.stft(x.flatten(), 8, window=x.new_ones(8), return_complex=True).real,
    ],
)
def test_what_only_cuda_takes_in_fp16_has_both_passes(function):
    torch.manual_seed(0)
    wide = torch.randn(4, 4).half().float().requires_grad_()
    expected = function(wide)
    expected.square().sum().backward()
    with emulate("a100"):
        narrow = wide.detach().cuda().half().requires_grad_()
        result = function(narrow)
        result.float().square().sum().backward()
    assert result.dtype == torch.half
    for got, wanted in ((result, expected), (narrow.grad, wide.grad)):
        assert (got - wanted).abs().max() <= 2**-8 * wanted.abs().max()


@pytest.mark.parametrize("bounds", [(0, 7), (0, 0), (2, 5)])
def test_integers_have_a_histogram_in_their_own_dtype(bounds):
    experts = torch.tensor([0, 7, 3, 3, 5, 2, 7, 1, 4])
    expected = torch.histc(experts.float(), 8, *bounds)
    with emulate("a100"):
        counts = torch.histc(experts.int().cuda(), 8, *bounds)
        assert (counts.dtype, counts.tolist()) == (torch.int, expected.tolist())
        assert (counts > 1).abs().tolist() == (expected > 1).tolist()


def test_an_fp16_transform_is_named_as_not_emulated():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with emulate("a100") as emulation, torch.inference_mode():
            assert torch.fft.rfft(ones(8)).dtype == torch.complex32
    assert emulation.unemulated_ops == ["aten::_fft_r2c (Half)"]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimizer_steps_in_fp32_and_rounds_once(kind, dtype):
    torch.manual_seed(0)
    start, gradient = torch.randn(2, 100).to(dtype)

    def stepped(as_dtype):
        weight = nn.Parameter(start.to("cuda", as_dtype, copy=True))
        weight.grad = gradient.to("cuda", as_dtype)
        kind([weight], lr=0.1, weight_decay=0.1, fused=True).step()
        return weight.to(dtype)

    with emulate("a100"):
        assert torch.equal(stepped(dtype), stepped(torch.float))
        assert not torch.equal(stepped(dtype), start)


def test_only_a_scalar_on_the_gpu_is_rounded_to_fp16():
    with emulate("a100"):
        quarter = ones(2) / 4
        for scalar in (torch.tensor(2.0**17), torch.tensor(2**17, device="cpu")):
            products = [quarter * scalar, scalar * quarter, quarter.clone().mul_(scalar)]
            assert torch.cat(products).tolist() == [2**15] * 6
            assert (scalar / (quarter * 16)).tolist() == [2**15] * 2
        assert (quarter * torch.tensor(2.0**17, device="cuda")).isinf().all()


def test_nearest_upsampling_of_few_channels_leaves_channels_last():
    with emulate("a100"):
        for channels, is_contiguous in ((3, True), (4, False)):
            image = ones(2, channels, 4, 4).to(memory_format=torch.channels_last)
            assert F.interpolate(image, scale_factor=2).is_contiguous() == is_contiguous


@pytest.mark.parametrize("gpu", emulated_gpus(), ids=lambda gpu: gpu.profile)
def test_the_queries_of_training_scripts_have_answers(gpu):
    outside = torch.version.cuda, torch.backends.cuda.is_built()
    with emulate(gpu):
        card = torch.cuda.get_device_properties("cuda")
        assert card.L2_cache_size < card.total_memory == torch.cuda.mem_get_info(device=0)[1]
        assert torch.accelerator.get_memory_info() == torch.cuda.mem_get_info()
        assert torch.cuda.memory_stats()["active_bytes.all.peak"] == 0
        assert torch.cuda.is_tf32_supported() == gpu.has_tf32
        assert int(torch.version.cuda.split(".")[0]) >= 12
        assert torch.backends.cuda.is_built()
        assert torch.backends.cudnn.is_available()
        assert torch.backends.cudnn.version() >= 90000
        with torch.backends.cudnn.flags(enabled=False):
            assert not torch.backends.cudnn.enabled
    assert (torch.version.cuda, torch.backends.cuda.is_built()) == outside


def test_transformers_takes_tf32_on_the_cards_that_have_it():
    from transformers.utils.import_utils import is_torch_tf32_available

    for gpu, expected in (("a100", True), ("t4", False)):
        with emulate(gpu):
            assert (
                getattr(is_torch_tf32_available, "__wrapped__", is_torch_tf32_available)()
                is expected
            )


def test_a_check_on_a_real_gpu_keeps_the_users_precision_switches():
    products = torch.backends.cuda.matmul
    assert products.allow_fp16_reduced_precision_reduction
    with _core.checks.repeatable_cuda():
        assert torch.are_deterministic_algorithms_enabled()
        assert products.allow_fp16_reduced_precision_reduction
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.filterwarnings("ignore::amp_regress.UnemulatedOpWarning")
def test_torchvisions_ops_take_fp16():
    from torchvision import ops

    with emulate("a100"), torch.autocast("cuda"):
        layer, image = ops.DeformConv2d(1, 1, 1).cuda(), ones(1, 1, 3, 3).requires_grad_()
        pooled = ops.roi_pool(
            layer(image, 0 * ones(1, 2, 3, 3)), [torch.tensor([[0, 0, 2, 2.0]])], 2
        )
        pooled.sum().backward()
    assert (pooled.dtype, layer.weight.grad.dtype) == (torch.half, torch.float)
    assert layer.bias.grad.item() == 4


def test_profiling_calls_run_and_are_quiet(capfd):
    with emulate("a100"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        torch.cuda.set_sync_debug_mode("warn")
        torch.cuda.cudart().cudaProfilerStart()
        torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("step"))
        assert (ones(2, 2) @ ones(2, 2)).sum() == 8
    assert "Failed to record" not in capfd.readouterr().err
