"""Emulations nest, end cleanly, keep to their thread, and refuse what they cannot do."""

import concurrent.futures
import multiprocessing.pool
import sys

import pytest
import torch

import amp_regress
from amp_regress import UnsupportedError, emulate


def overflows():
    """Only an fp16 accumulator overflows on the way to this sum of 0."""
    weight = torch.tensor([1.0, 1, -1, -1], dtype=torch.half).view(1, 4, 1)
    return bool(torch.conv1d(torch.full((1, 4, 1), 4e4, dtype=torch.half), weight).isinf())


def state_of_pytorch():
    owners = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    owners += [torch.Tensor, torch.autocast, torch.amp.GradScaler, torch.nn.DataParallel]
    return {
        (owner.__name__, name): (
            id(value),
            id(value.__code__) if type(value) is type(overflows) else 0,
        )
        for owner in owners
        for name, value in vars(owner).items()
    } | {
        "autocast": [
            (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
        ],
        "modes": torch._C._len_torch_function_stack(),
        "keys": str(torch._C._dispatch_tls_local_include_set()),
        "onednn": torch.backends.mkldnn.enabled,
        "device": torch.ones(1).cuda().device if torch.cuda.is_available() else None,
        "emulation": amp_regress.current_emulation(),
    }


def test_the_innermost_emulation_counts():
    with emulate("gtx1660"):
        assert overflows()
        with torch.autocast("cuda", torch.bfloat16), emulate("a100"):
            assert not overflows()
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16
        assert overflows()
        assert "1660" in torch.cuda.get_device_name()
    assert not overflows()


def test_nothing_is_left_behind_after_an_exception():
    def fail():
        with emulate("gtx1660"), emulate("a100"):
            torch.set_autocast_enabled("cuda", True)
            torch.ones(2, 3).cuda() @ torch.ones(2, 3)

    emulate("a100")
    before = state_of_pytorch()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fail()
    assert state_of_pytorch() == before
    assert not torch.ones(1).is_cuda


def test_an_emulation_is_a_decorator_too():
    decorated = emulate("GTX1660")(overflows)
    assert decorated()
    assert decorated()


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'a10'.*a100, gtx1660"):
        emulate("a10")


def test_emulations_must_end_in_order():
    with emulate("a100") as outer, emulate("gtx1660"):
        with pytest.raises(RuntimeError, match="reverse order"):
            outer.__exit__(None, None, None)
        assert overflows()


def test_a_pools_task_runs_in_the_emulation_that_submitted_it():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with emulate("gtx1660"):
            assert pool.submit(overflows).result()
            assert pool.submit(lambda: torch.ones(1).cuda().is_cuda).result()
        assert not pool.submit(overflows).result()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other thread would have a GPU")
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_any_other_thread_enters_its_own_emulation():
    with multiprocessing.pool.ThreadPool(1) as thread, emulate("a100"):
        assert not thread.apply(torch.cuda.is_available)
        assert thread.apply(emulate("gtx1660")(overflows))
        for needs_a_gpu in (
            lambda: torch.autocast("cuda").__enter__(),
            lambda: torch.ones(1).cuda(),
        ):
            with pytest.raises(UnsupportedError, match="on this thread too"):
                thread.apply(needs_a_gpu)
        assert "A100" in torch.cuda.get_device_name()


def test_what_needs_cuda_itself_stops():
    @torch.library.custom_op("amp_regress_test::on_cuda", mutates_args=(), device_types="cuda")
    def on_cuda(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    with emulate("a100"):
        with pytest.raises(UnsupportedError, match=r"test::on_cuda.*only a CUDA kernel"):
            on_cuda(torch.ones(1, device="cuda"))
        with pytest.raises(UnsupportedError, match="custom CUDA"):
            torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return x; }")(1)
        with pytest.raises(UnsupportedError, match="needs CUDA itself"):
            torch.cuda.cudart().cudaHostRegister(0, 0, 0)
        with pytest.raises(UnsupportedError, match="needs CUDA itself"):
            torch.cuda.current_blas_handle()
