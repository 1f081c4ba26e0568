"""earthspecies/avex#170: EfficientNet gives NaN gradients under fp16, with a finite loss."""

import pytest
import torch
import torchvision
from torch.utils.checkpoint import checkpoint

from amp_regress import emulate


class Classifier(torch.nn.Module):
    def __init__(self, fixed, checkpointing=False):
        super().__init__()
        self.fixed, self.checkpointing = fixed, checkpointing
        torch.manual_seed(0)
        self.network = torchvision.models.efficientnet_b0(num_classes=8)
        # Fresh weights do not fail. Training leaves nearly dead filters and uneven gains.
        for module in self.network.modules():
            if isinstance(module, torch.nn.Conv2d) and module.bias is None:
                module.weight.data[torch.rand(module.out_channels) < 0.3] *= 1e-3
            elif isinstance(module, torch.nn.BatchNorm2d):
                module.weight.data.uniform_(0.5, 16)

    def features(self, x):
        in_fp16 = (
            x.is_cuda
            and torch.is_autocast_enabled()
            and torch.get_autocast_dtype("cuda") == torch.float16
        )
        if self.fixed and in_fp16 and torch.is_grad_enabled():
            with torch.autocast(device_type="cuda", enabled=False):
                return self.extract(x.float())
        return self.extract(x)

    def extract(self, x):
        if not (self.checkpointing and self.training):
            return self.network.features(x)
        for stage in self.network.features:
            x = checkpoint(stage, x, use_reentrant=False)
        return x

    def forward(self, x):
        return self.network.classifier(self.features(x).mean((2, 3)))


def spectrograms():
    return (0.35 + 0.05 * torch.randn(4, 1, 64, 64)).repeat(1, 3, 1, 1).cuda()


@pytest.fixture(autouse=True)
def _emulated():
    with emulate("a100"):
        yield


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fixed", "gradients_are_finite"),
    [(torch.float16, False, False), (torch.float16, True, True), (torch.bfloat16, False, True)],
    ids=["fp16", "fp16_fixed", "bf16"],
)
def test_only_unguarded_fp16_breaks_the_gradients(
    dtype, fixed, gradients_are_finite, checkpointing
):
    model = Classifier(fixed, checkpointing).cuda()
    with torch.autocast("cuda", dtype):
        logits = model(spectrograms())
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(4, device="cuda"))
    loss.backward()
    assert loss.isfinite()
    assert all(p.grad.isfinite().all() for p in model.parameters()) == gradients_are_finite


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_guard_acts_only_when_training_in_fp16(checkpointing):
    model = Classifier(fixed=True, checkpointing=checkpointing).cuda()

    def feature_dtype(dtype):
        with torch.autocast("cuda", dtype):
            return model.features(spectrograms()).dtype

    assert feature_dtype(torch.float16) == torch.float32
    assert feature_dtype(torch.bfloat16) == torch.bfloat16
    model.eval()
    with torch.no_grad():
        assert feature_dtype(torch.float16) == torch.float16
    model.train().fixed = False
    assert feature_dtype(torch.float16) == torch.float16
