"""A model that we did not write, from Hugging Face. benchmarks/pretrained_models.py has more."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F

from amp_regress import emulate


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=4)


def fine_tune(network, device, dtype, steps):
    """The losses, and the head's first gradient. One flipped ReLU can move the others by 9%."""
    torch.manual_seed(0)
    images = F.interpolate(torch.randn(4, 3, 8, 8), 64, mode="bicubic").to(device)
    model = copy.deepcopy(network).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=dtype == torch.float16)
    losses, gradients = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            logits = model(images)
            loss = F.cross_entropy(logits, torch.arange(4, device=device))
        assert logits.dtype == dtype
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        gradients.append(model.fc.weight.grad)
    return losses, gradients[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_resnet18_fine_tunes(network, dtype):
    (stock_loss,), stock_gradient = fine_tune(network, "cpu", torch.float32, steps=1)
    with emulate("v100") as emulation:
        losses, gradient = fine_tune(network, "cuda", dtype, steps=3)
    assert emulation.unemulated_ops == []
    assert losses[0] == pytest.approx(stock_loss, rel=4 * max(torch.finfo(dtype).eps, 1e-5))
    assert losses[-1] < 0.9 * losses[0]
    # Each of 18 layers rounds its inputs, weights and output.
    bound = 3 * 18 * max(torch.finfo(dtype).eps, 1e-6)
    assert (gradient - stock_gradient).norm() < bound * stock_gradient.norm()
