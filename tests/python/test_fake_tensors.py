"""The op hook shares its dispatch key with the C++ fake tensors of newer PyTorch."""

import contextlib

import pytest
import torch
from torch._subclasses import fake_tensor

from amp_regress import emulate

MODES = ["FakeTensorMode", "CppFakeTensorMode"]


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize("inside", [False, True], ids=["after", "inside"])
def test_fake_tensors_and_emulation_both_keep_working(name, inside):
    if not hasattr(fake_tensor, name):
        pytest.skip(f"this PyTorch has no {name}")

    def long_sum():
        ones = torch.ones(1, 4096, 1, 1, dtype=torch.float16)
        return torch.nn.functional.conv2d(ones, ones).item()

    with emulate("gtx1660"):
        assert long_sum() == 2048  # Where an fp16 running sum stops growing.
    with emulate("gtx1660") if inside else contextlib.nullcontext():
        with getattr(fake_tensor, name)():
            product = torch.empty(2, 3) @ torch.empty(3, 5)
        assert fake_tensor.is_fake(product)
        assert product.shape == (2, 5)
        assert long_sum() == (2048 if inside else 4096)
