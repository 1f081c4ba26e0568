"""Autocast, scalers, optimisers and checkpointing, as code for a GPU uses them."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from amp_regress import UnsupportedError, emulate

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*is deprecated"),
    pytest.mark.filterwarnings("ignore:.*CUDA is not available"),
]


def product_dtype():
    return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype


@pytest.mark.parametrize(
    ("region", "dtype"),
    [
        (lambda: torch.autocast("cuda"), torch.float16),
        (lambda: torch.autocast("cuda", torch.bfloat16), torch.bfloat16),
        (lambda: torch.amp.autocast(device_type="cuda", dtype=torch.float16), torch.float16),
        (lambda: torch.cuda.amp.autocast(), torch.float16),
        (lambda: torch.cuda.amp.autocast(dtype=torch.bfloat16), torch.bfloat16),
        (lambda: torch.autocast(torch.ones(1).cuda().device.type), torch.float16),
    ],
)
def test_every_spelling_of_autocast(region, dtype):
    with emulate("a100"):
        with region():
            assert product_dtype() == dtype
            assert torch.is_autocast_enabled()
            assert torch.is_autocast_enabled("cuda")
            assert torch.get_autocast_dtype("cuda") == torch.get_autocast_gpu_dtype() == dtype
            with torch.autocast("cuda", enabled=False):
                assert product_dtype() == torch.float32
                assert not torch.is_autocast_enabled()
            assert product_dtype() == dtype
        assert product_dtype() == torch.float32


def test_the_policy_is_cudas():
    x = torch.ones(4, 4, dtype=torch.half)
    with emulate("a100"), torch.autocast("cuda"):
        assert {x.sum().dtype, x.softmax(0).dtype, x.exp().dtype} == {torch.float32}
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            torch.nn.functional.binary_cross_entropy(x, x)
    with torch.autocast("cpu", torch.float16):
        assert x.exp().dtype == torch.float16


def test_custom_functions_see_the_forward_passs_autocast():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(_, x):
            return x.clone()

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(_, gradient):
            seen.append((product_dtype(), gradient.is_cuda))
            return gradient

    class InFp32(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(_, x):
            return x @ x

    with emulate("a100"):
        with torch.autocast("cuda", torch.bfloat16):
            y = Probe.apply(torch.ones(2, requires_grad=True))
            assert InFp32.apply(torch.ones(2, 2).half()).dtype == torch.float32
        y.sum().backward()
    assert seen == [(torch.bfloat16, True)]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("enabled", [True, False])
def test_a_checkpoint_replays_the_same_arithmetic(reentrant, enabled):
    layer = torch.nn.Linear(16, 16)
    seen = []

    def block(x):
        y = layer(x) + torch.rand(16, device="cuda")
        seen.append((product_dtype(), y.is_cuda))
        return layer(torch.nn.functional.dropout(y).sin())

    def gradient(call):
        torch.manual_seed(0)
        layer.zero_grad()
        x = torch.randn(4, 16, device="cuda", requires_grad=True)
        with torch.autocast("cuda"), torch.autocast("cuda", enabled=enabled):
            y = call(x)
        y.float().square().sum().backward()
        return x.grad

    with emulate("a100"):
        plain = gradient(block)
        replayed = gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    assert torch.equal(plain, replayed)
    assert seen == 3 * [(torch.float16 if enabled else torch.float32, True)]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize(
    "how", [{}, {"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_a_scaler_skips_overflows_with_every_kind_of_optimiser(kind, how):
    with emulate("a100"):
        model = torch.nn.Linear(4, 1).cuda()
        optimizer = kind(model.parameters(), lr=0.1, **how)
        scaler = torch.amp.GradScaler(init_scale=2.0**17)
        moved = []
        for _ in range(3):
            before = model.weight.detach().clone()
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(torch.ones(1, 4, device="cuda")).sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            scaler.step(optimizer)
            scaler.update()
            moved.append(not torch.equal(before, model.weight))
        # The output's gradient is the scale, and 2^15 is the first that fp16 holds.
        assert moved == [False, False, True]
        assert scaler.get_scale() == 2.0**15
        torch.testing.assert_close(model.weight, before - 0.1, atol=1e-3, rtol=0)


def test_objects_made_before_the_context_work_inside_it():
    on, off = torch.autocast("cuda"), torch.autocast("cuda", enabled=False)
    decorated = torch.cuda.amp.autocast(dtype=torch.bfloat16)(product_dtype)
    scaler, no_scaler = torch.amp.GradScaler(init_scale=8.0), torch.amp.GradScaler(enabled=False)
    for _ in range(2):
        with emulate("a100"), on:
            assert product_dtype() == torch.float16
            assert decorated() == torch.bfloat16
            assert off(product_dtype)() == torch.float32
            assert scaler.scale(torch.ones(())) == 8
            assert no_scaler.scale(torch.ones(())) == 1
        assert decorated() == torch.float32
        assert scaler.is_enabled() == torch.cuda.is_available()


@pytest.mark.skipif(torch.cuda.is_available(), reason="autocast would be on")
def test_an_autocast_around_the_emulation_is_refused():
    with torch.autocast("cuda"), pytest.raises(UnsupportedError, match="first"), emulate("a100"):
        pass


OLDER_OBJECTS = """
import pytest, torch
def dtype(): return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype
@torch.autocast("cuda", torch.bfloat16)
def on(): return dtype()
@torch.amp.autocast(device_type="cuda", enabled=False)
def off(): return dtype()
@torch.cuda.amp.autocast(False)
def off_by_position(): return dtype()
region, scaler = torch.autocast("cuda"), torch.amp.GradScaler()

import amp_regress
with amp_regress.emulate("a100"), torch.autocast("cuda"):
    assert (on(), off(), off_by_position()) == (torch.bfloat16, torch.float32, torch.float32)
    with pytest.raises(amp_regress.UnsupportedError, match="autocast was made before"), region:
        pass
    with pytest.raises(amp_regress.UnsupportedError, match="GradScaler was made before"):
        scaler.scale(torch.ones(()))
"""


def test_objects_older_than_the_import_work_or_stop(tmp_path):
    (tmp_path / "script.py").write_text(OLDER_OBJECTS)
    subprocess.run(
        ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, tmp_path / "script.py"], check=True
    )
