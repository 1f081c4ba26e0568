"""computational-cell-analytics/micro-sam#1234: a 3x3 convolution overflows on a GTX 1660 Ti."""

import pytest
import torch

from amp_regress import emulate, emulated_gpus


def mixed_precision_dtype(device):
    major, _ = torch.cuda.get_device_capability(device)
    has_tensor_cores = major >= 8 or (
        major == 7 and "GTX 16" not in torch.cuda.get_device_name(device)
    )
    return torch.float16 if has_tensor_cores else torch.bfloat16


def modules_with_nonfinite_outputs(dtype):
    """The thread's diagnostic, a forward hook on every module, and then the loss."""
    torch.manual_seed(0)
    decoder = torch.nn.Sequential(
        torch.nn.Conv2d(512, 512, 3, padding=1), torch.nn.InstanceNorm2d(512)
    ).cuda()
    # The running sum climbs through one half of the channels, and comes back through the other.
    weight = decoder[0].weight.data.normal_(0, 0.02)
    weight[:, :256] += 0.06
    weight[:, 256:] -= 0.06
    found = []
    for name, module in decoder.named_children():
        module.register_forward_hook(
            lambda _, __, output, name=name: None if output.isfinite().all() else found.append(name)
        )
    with torch.autocast("cuda", dtype):
        loss = decoder(1000 + 100 * torch.randn(1, 512, 4, 4, device="cuda")).square().mean()
    return found if loss.isfinite() else [*found, "loss"]


@emulate("gtx1660")
def test_fp16_fails_at_the_convolution():
    assert modules_with_nonfinite_outputs(torch.float16) == ["0", "1", "loss"]


@emulate("gtx1660")
def test_deterministic_mode_is_no_cure():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert "loss" in modules_with_nonfinite_outputs(torch.float16)


@pytest.mark.parametrize("gpu", emulated_gpus(), ids=lambda gpu: gpu.profile)
def test_the_fix_cures_it_and_keeps_fp16_on_tensor_cores(gpu):
    with emulate(gpu):
        # So this cannot stand in for the rule.
        assert torch.cuda.is_bf16_supported()
        dtype = mixed_precision_dtype(torch.device("cuda"))
        assert dtype == (torch.bfloat16 if gpu.profile == "gtx1660" else torch.float16)
        assert modules_with_nonfinite_outputs(dtype) == []
