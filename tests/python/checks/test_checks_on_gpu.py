"""watch, explain and amp.check on a real GPU."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loops import Squaring, labelled, mlp, training
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import amp_regress

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def place(fault):
    return fault.step, fault.phase, fault.module, fault.op


@pytest.mark.parametrize("fused", [None, True])
def test_watch_passes_routine_skips_and_finds_the_overflow(fused):
    model = Squaring(gain=1).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    loop = training(model, optimizer=optimizer, init_scale=2.0**24)
    with amp_regress.watch(model) as watch:
        for batch in labelled(12):
            loop.step(batch)
        assert loop.scaler.get_scale() < 2.0**24
        assert watch.first_fault is None
        loop.step(labelled(1, size=1000)[0])
    assert place(watch.first_fault) == (12, "forward", "square", "aten::mul")


@pytest.mark.parametrize("backend", ["MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_watch_raises_no_alarm_in_attention_of_a_ragged_length(backend):
    block = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    loop = training(nn.Sequential(block, nn.Flatten(), nn.Linear(17 * 32, 4)), init_scale=2.0**24)
    with sdpa_kernel(getattr(SDPBackend, backend)), amp_regress.watch(loop.model) as watch:
        for _, labels in labelled(12):
            loop.step((torch.randn(16, 17, 32, device="cuda"), labels))
    assert loop.scaler.get_scale() < 2.0**24
    assert watch.first_fault is None


@pytest.mark.parametrize("checkpointed", [False, True])
def test_watch_ties_a_backward_op_to_its_module(checkpointed):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False), nn.Tanh()).cuda()
    nn.init.constant_(model[1].weight, 1000)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    x = torch.ones(1, 2).cuda()
    with amp_regress.watch(model) as watch:
        with torch.autocast("cuda"):
            y = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        (100 * y.float().sum()).backward()
    assert place(watch.first_fault) == (0, "backward", "1", "aten::mm")


def test_explain_finds_a_cure_and_restores_the_state():
    loop, batches = training(nn.Sequential(nn.Dropout(0.1), Squaring())), labelled()
    before = copy.deepcopy(loop.model.state_dict()), torch.cuda.get_rng_state()
    answer = amp_regress.explain(loop.model, loop.step, batches)
    assert (answer.emulated, answer.cause) == (False, "result_too_large")
    assert answer.fixes[0].modules == ["1.square"]
    assert "bf16" in [fix.kind for fix in answer.fixes]
    after = loop.model.state_dict(), torch.cuda.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_explain_repeats_an_iterator_that_draws_on_the_gpu():
    loop, labels = training(nn.Sequential(nn.Dropout(0.5), mlp())), labelled(1)[0][1]
    batches = ((torch.randn(16, 8, device="cuda"), labels) for _ in range(100))
    assert amp_regress.explain(loop.model, loop.step, batches).outcome == "healthy"


def test_explain_adds_a_scaler():
    model = mlp().cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-14)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(x), y) * 1e-7
        loss.backward()
        optimizer.step()
        return loss

    answer = amp_regress.explain(model, step, labelled(1))
    assert (answer.cause, answer.fixes[0].kind) == ("scale_too_low", "dynamic_scaler")


GATE = """
import pytest
from loops import *

@pytest.mark.amp(precisions=["fp32", "bf16", "fp16"])
def test_gate(amp):
    block = nn.TransformerEncoderLayer(8, 2, 32)
    loop = training(nn.Sequential(block, mlp()))
    parts = [loop.model, loop.optimizer, loop.scaler]
    def save(path):
        torch.save([torch.cuda.get_rng_state(), [part.state_dict() for part in parts]], path)
    def load(path):
        generator, states = torch.load(path)
        torch.cuda.set_rng_state(generator)
        for part, state in zip(parts, states):
            part.load_state_dict(state)
    amp.check(loop.model, loop.step, labelled(), save=save, load=load, golden=True)
"""


def test_the_gate_runs_on_the_real_gpu_by_default(tmp_path):
    (tmp_path / "test_gate.py").write_text(GATE)
    path = os.pathsep.join([str(Path(__file__).parents[1] / "support"), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path}
    command = ["pytest", "-p", "amp_regress.pytest_plugin", "--amp-out=out", "--amp-accept"]
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=environment, check=True)
    cells = json.loads((tmp_path / "out/results.json").read_text())["cells"]
    assert [(cell["emulated"], cell["status"]) for cell in cells] == [(False, "pass")] * 3
