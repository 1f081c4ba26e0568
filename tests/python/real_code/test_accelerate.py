"""huggingface/accelerate#101, with the real package: the loss is scaled twice."""

import math

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from amp_regress import emulate


@pytest.fixture
def accelerator():
    with emulate("a100"):
        yield Accelerator(mixed_precision="fp16")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def train(accelerator, scales_again):
    torch.manual_seed(0)
    inputs = torch.randn(64, 16, device=accelerator.device)
    labels = (inputs @ torch.randn(16, 4, device=accelerator.device)).argmax(1)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)
    own_scaler = torch.amp.GradScaler(enabled=scales_again)
    losses, skipped = [], 0
    for _ in range(60):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        accelerator.backward(own_scaler.scale(loss))
        optimizer.step()
        losses.append(loss.item())
        skipped += optimizer.step_was_skipped
    return losses, skipped


def test_accelerate_takes_the_emulated_gpu_for_a_real_one(accelerator):
    seen = []
    layer = torch.nn.Linear(2, 2)
    layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    output = accelerator.prepare(torch.nn.Sequential(layer))(torch.ones(2))
    assert accelerator.device.type == "cuda"
    assert (seen, output.dtype) == ([torch.float16], torch.float32)


def test_one_scaler_trains(accelerator):
    losses, skipped = train(accelerator, scales_again=False)
    assert skipped == 0
    assert losses[-1] < losses[0] / 5


def test_two_scalers_give_a_nan_loss(accelerator):
    losses, skipped = train(accelerator, scales_again=True)
    assert skipped > len(losses) / 2
    assert math.isnan(losses[-1])
