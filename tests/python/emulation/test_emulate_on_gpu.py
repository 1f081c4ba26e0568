"""The emulation of this machine's GPU, against the card itself."""

import copy

import pytest
import torch
import torch.nn.functional as F

from amp_regress import emulate, emulated_gpus

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture
def emulation():
    capability = torch.cuda.get_device_capability()
    for gpu in emulated_gpus():
        if gpu.capability == capability >= (8, 0):
            return emulate(gpu)
    pytest.skip(f"no profile is known to match a GPU of compute capability {capability}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_product_of_one_block_has_the_cards_bits(emulation, dtype):
    """With 16 terms there is no order of blocks for cuBLAS to choose."""
    torch.manual_seed(0)
    a, b = torch.randn(256, 16).to(dtype), torch.randn(16, 256).to(dtype)
    real = torch.mm(a.cuda(), b.cuda(), torch.float32).cpu()
    with emulation:
        emulated = torch.mm(a.cuda(), b.cuda(), torch.float32)
    assert not emulated.is_cuda
    assert torch.equal(emulated, real)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_step_has_the_cards_dtypes_and_nearly_its_numbers(emulation, dtype):
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv1d(8, 16, 3, padding=1),
        torch.nn.GroupNorm(2, 16),
        torch.nn.SiLU(),
        torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True),
        torch.nn.Flatten(),
        torch.nn.Linear(512, 4),
    )
    inputs = torch.randn(8, 8, 32)

    def step():
        model, dtypes = copy.deepcopy(network).cuda(), []
        for module in model:
            module.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
        with torch.autocast("cuda", dtype):
            loss = F.cross_entropy(model(inputs.cuda()), torch.arange(8, device="cuda") % 4)
        (256 * loss).backward()
        return dtypes, torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()

    real_dtypes, real = step()
    with emulation:
        dtypes, emulated = step()
    assert dtypes == real_dtypes
    assert (emulated - real).norm() < 4 * torch.finfo(dtype).eps * real.norm()


def test_tensors_on_the_real_gpu_are_left_alone(emulation):
    real = torch.ones(2, 2, device="cuda")
    with emulation:
        product = (real @ real).cuda()
    assert product.is_cuda
