"""A watch sees inside a kernel, and minds only the lanes that are stored."""

import math

import pytest
import torch
from torch import nn

import amp_regress
from amp_regress._torch.tensors import unobserved

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402


@triton.jit
def apply(source, target, size, function: tl.constexpr):
    places = tl.program_id(0) * 8 + tl.arange(0, 8)
    x = tl.load(source + places)
    tl.store(target + places, function(x), mask=tl.arange(0, 8) < size)


def by_rows(function, x, size=8):
    result = torch.zeros_like(x)
    apply[(len(x),)](x, result, size, function)
    return result


def fault_of(compute, *last, dtype=torch.float16):
    """The row ends in these values."""
    with amp_regress.emulate("a100"):
        model = nn.Linear(8, 1).cuda()
        x = torch.tensor([[1.0] * (8 - len(last)) + list(last)] * 2, device="cuda", dtype=dtype)
        with amp_regress.watch(model) as watch:
            model(compute(x).float()).sum().backward()
    return watch.first_fault


@triton.jit
def normalised(x):
    squares = x * x
    return x * tl.rsqrt(tl.sum(squares.to(tl.float32)))


@triton.jit
def square(x):
    return x * x


@triton.jit
def square_if_small(x):
    return tl.where(x < 100, x * x, x)


@triton.jit
def sigmoid(x):
    return tl.sigmoid(x.to(tl.float32))


@triton.jit
def root_of_square(x):
    squares = x * x
    return tl.sqrt(squares.to(tl.float32) - 0.5)


def test_an_overflow_has_the_kernels_line_although_the_output_is_finite():
    fault = fault_of(lambda x: by_rows(normalised, x), 300)
    assert (fault.kind, fault.file, fault.code) == ("overflow", __file__, "squares = x * x")
    assert "apply[(len(x),)](x, result, size, function)" in str(fault)


def test_discarded_lanes_raise_no_alarm():
    assert fault_of(lambda x: by_rows(square, x, size=7), 300) is None
    assert fault_of(lambda x: by_rows(square, x, size=8), 300).kind == "overflow"
    assert fault_of(lambda x: by_rows(square_if_small, x), 300) is None
    assert fault_of(lambda x: by_rows(square_if_small, x), -300).kind == "overflow"


def test_an_exponential_may_overflow_on_the_way_to_its_limit():
    assert fault_of(lambda x: by_rows(sigmoid, x), -300) is None


def test_a_discarded_lane_does_not_take_the_blame():
    fault = fault_of(lambda x: by_rows(root_of_square, x, size=7), 0, 300)
    assert (fault.kind, fault.op) == ("undefined", "aten::sqrt")
    assert "tl.sqrt" in fault.code


def test_a_value_that_passes_through_keeps_its_origin():
    def compute(x):
        logarithms = x.log()
        return by_rows(root_of_square, logarithms + 1)

    assert fault_of(compute, -1).code == "logarithms = x.log()"


@triton.jit
def masked_scores(x):
    return tl.where(x > 5, -float("inf"), x)


def test_a_stored_mask_is_no_fault():
    assert fault_of(lambda x: by_rows(masked_scores, x).softmax(1), 9) is None


class SquaredGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return by_rows(root_of_square, gradient.contiguous())


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_backward_kernel_has_its_own_line_and_a_scaler_excuses_it(has_scaler):
    with amp_regress.emulate("a100"):
        model = nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(init_scale=2, enabled=has_scaler)
        with amp_regress.watch(model) as watch:
            y = SquaredGradient.apply(model(torch.ones(2, 8).cuda()).half())
            scaler.scale(300 * y.float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    fault = watch.first_fault
    assert (
        fault is None
        if has_scaler
        else (fault.phase, fault.code) == ("backward", "squares = x * x")
    )


@torch.library.triton_op("kernel_tests::normalised", mutates_args=())
def as_triton_op(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty(x.shape, device="cuda", dtype=x.dtype)
    torch.library.wrap_triton(apply)[(len(x),)](x, result, 8, normalised)
    return result


@torch.library.custom_op("kernel_tests::on_cuda", mutates_args=(), device_types="cuda")
def as_custom_op(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return by_rows(normalised, x)


@pytest.mark.parametrize("op", [as_triton_op, as_custom_op])
def test_a_custom_op_does_not_hide_its_kernel(op):
    assert fault_of(op, 3) is None
    assert fault_of(op, 300).code == "squares = x * x"


@pytest.fixture
def launches_on_a_stand_in_gpu(monkeypatch):
    """Like a card, it computes out of the watch's sight."""
    launches = []

    def run(kernel, source, target, size, function, *, grid, warmup):
        launches.append(grid)
        with unobserved():
            target.copy_(((source * source).float() - 0.5).sqrt())

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100-SXM4-80GB")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    return launches


@pytest.mark.parametrize(
    ("last", "line"), [(2, None), (300, "squares = x * x"), (0, "tl.sqrt"), (-1, "x.abs().log()")]
)
def test_a_bad_launch_on_a_real_gpu_is_replayed(launches_on_a_stand_in_gpu, last, line):
    model = nn.Linear(8, 1)
    x = torch.tensor([[1.0] * 7 + [last]] * 2).half()
    with amp_regress.watch(model) as watch:
        x = (-x.abs().log() - 1).sqrt() if last < 0 else x
        y = by_rows(root_of_square, x)
        model(y.float()).sum().backward()
    assert len(launches_on_a_stand_in_gpu) == 1
    assert line in watch.first_fault.code if line else watch.first_fault is None
    assert last < 0 or y[0, 0].item() == pytest.approx(math.sqrt(0.5), abs=1e-3)
