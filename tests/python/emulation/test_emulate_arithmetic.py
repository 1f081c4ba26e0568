"""What emulated tensors compute, and that threads change none of it."""

import contextlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import amp_regress
from amp_regress import emulate


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def switches():
    """Not by monkeypatch, which may try to delete them."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32, matmul.allow_fp16_accumulation
    yield matmul
    matmul.allow_tf32, matmul.allow_fp16_accumulation = before


def small_terms_kept(gpu):
    """Each 2^-25 survives only in a block that keeps 25 bits below the 1."""
    a = torch.tensor([[1.0] + [2.0**-12] * 4], dtype=torch.half)
    b = torch.tensor([[1.0]] + [[2.0**-13]] * 4, dtype=torch.half)
    with emulate(gpu):
        return torch.mm(a, b, torch.float32).item() - 1


def test_each_gpu_truncates_at_its_own_bit():
    assert small_terms_kept("a100") == 0
    assert small_terms_kept("h100") == 2.0**-23


def test_tf32_follows_pytorchs_switches(switches):
    x = torch.full((2, 2), 1 + 2.0**-12)
    with emulate("a100"):
        assert torch.equal(x @ torch.eye(2), x)
        switches.allow_tf32 = True
        assert torch.equal(x @ torch.eye(2), torch.ones(2, 2))
        with emulate("v100"):
            assert torch.equal(x @ torch.eye(2), x)


def test_fp16_sums_follow_pytorchs_switch(switches):
    a = torch.tensor([[4e4] * 16 + [-4e4] * 16], dtype=torch.half)
    b = torch.ones(32, 2, dtype=torch.half)
    with emulate("a100"):
        assert (a @ b).eq(0).all()
        switches.allow_fp16_accumulation = True
        assert (a @ b).isinf().all()


PRODUCTS = {
    "wide": (torch.matmul, (30, 200), (200, 700)),
    "tall": (torch.matmul, (601, 130), (130, 50)),
    "small and deep": (torch.matmul, (27, 3000), (3000, 67)),
    "batched": (torch.matmul, (7, 65, 70), (7, 70, 90)),
    "convolution": (lambda x, w: F.conv2d(x, w, None, 2, 1), (3, 20, 23, 23), (40, 20, 3, 3)),
    "grouped": (lambda x, w: F.conv2d(x, w, groups=6), (2, 48, 20, 20), (60, 8, 3, 3)),
    "depthwise": (
        lambda x, w: F.conv2d(x, w, None, 2, 2, 1, 100),
        (4, 100, 32, 32),
        (100, 1, 5, 5),
    ),
}


@pytest.mark.parametrize("gpu", ["a100", "gtx1660"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_threads_change_no_bit(name, dtype, gpu):
    product, *shapes = PRODUCTS[name]
    torch.manual_seed(0)
    operands = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def run(count):
        with threads(count), emulate(gpu):
            result = product(*operands)
            return result, *torch.autograd.grad(result, operands, result.detach() / 64)

    alone = run(1)
    exact = product(*(operand.double() for operand in operands))
    assert (alone[0] - exact).norm() < 0.01 * exact.norm()
    for count in (2, 5):
        assert all(map(torch.equal, alone, run(count)))


def test_the_kernels_run_on_pytorchs_threads():
    """By where the CPU time is booked, which does not depend on how busy the machine is."""
    script = """
import time, torch, amp_regress
torch.set_num_threads(2)
a = torch.randn(1024, 1024).half()
with amp_regress.emulate("a100"):
    process, thread = time.process_time(), time.thread_time()
    for _ in range(5):
        a @ a
    print((time.thread_time() - thread) / (time.process_time() - process))
"""
    sleepers = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}
    share = subprocess.check_output([sys.executable, "-c", script], env=os.environ | sleepers)
    assert float(share) < 0.85


def test_ops_that_are_not_emulated_are_named():
    outer = emulate("a100")
    with pytest.warns(amp_regress.UnemulatedOpWarning, match="A100.*aten::lstm"), outer:  # noqa: PT031
        torch.ones(2, 2) @ torch.ones(2, 2)
        assert outer.unemulated_ops == []
        with emulate("t4") as inner:
            torch.nn.LSTM(2, 2).cuda()(torch.ones(1, 2))
            assert inner.unemulated_ops == ["aten::lstm"]
    assert outer.unemulated_ops == inner.unemulated_ops == ["aten::lstm"]


def test_an_extensions_cpu_kernel_is_named_where_it_stands_in_for_a_cuda_one():
    @torch.library.custom_op(
        "amp_regress_test::twice", mutates_args=(), device_types=("cpu", "cuda")
    )
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with pytest.warns(amp_regress.UnemulatedOpWarning, match="test::twice"), emulate("a100"):
        twice(torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript_is_emulated_too():
    def function(a, b):
        return torch.tanh(a @ b) * 3 + 1

    a, b = torch.randn(2, 16, 16)
    with emulate("a100"), torch.autocast("cuda"):
        scripted = torch.jit.script(function)
        expected = function(a, b)
        assert expected.dtype == torch.float16
        for _ in range(4):
            torch.testing.assert_close(scripted(a, b), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_pointwise_op_may_return_something_other_than_a_tensor(dtype):
    x = torch.ones(3, dtype=dtype)
    with emulate("a100"):
        assert torch.equal(x, x.clone())
        assert not x.equal(x + 1)


@pytest.mark.parametrize("case", ["mm.fp16", "mm.tf32", "linear.fp16", "linear.tf32"])
def test_whole_cublas_calls_have_the_bits_that_an_h200_gave(case, switches):
    measured = load_file(Path(__file__).parents[2] / "captures/h200_cublas.safetensors")
    operands = [measured.get(f"{case}.{name}") for name in ("input", "weight", "bias")]

    def is_matched_by(gpu):
        with emulate(gpu):
            switches.allow_tf32 = True
            return torch.equal(F.linear(*operands), measured[f"{case}.result"])

    assert is_matched_by("h100")
    assert not is_matched_by("gtx1660")


def test_an_op_is_not_taken_for_an_earlier_one_that_was_removed():
    # PyTorch gives a new op the memory of one that has just gone.
    for attempt in range(20):
        has_cuda_kernel = attempt % 2 == 1
        name = f"op_{attempt}"
        with torch.library._scoped_library("short_lived", "DEF") as library:
            library.define(f"{name}(Tensor x) -> Tensor")
            for key in ["CPU", "CUDA"] if has_cuda_kernel else ["CPU"]:
                library.impl(name, torch.clone, key)
            with warnings.catch_warnings(), emulate("a100") as emulation:
                warnings.simplefilter("ignore", amp_regress.UnemulatedOpWarning)
                getattr(torch.ops.short_lived, name)(torch.ones(2))
        assert emulation.unemulated_ops == ([f"short_lived::{name}"] if has_cuda_kernel else [])
