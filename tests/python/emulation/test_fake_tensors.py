"""The op hook shares its dispatch key with the C++ fake tensors of newer PyTorch."""

import pytest
import torch
from torch._subclasses import fake_tensor

from amp_regress import UnsupportedError, emulate

needs_cpp_mode = pytest.mark.skipif(
    not hasattr(fake_tensor, "CppFakeTensorMode"), reason="this PyTorch has no C++ fake tensors"
)


def long_sum():
    """4096, but a running sum in fp16 stops growing at 2048."""
    ones = torch.ones(1, 4096, 1, 1, dtype=torch.float16)
    return torch.nn.functional.conv2d(ones, ones).item()


def check_fakes(mode):
    with mode:
        product = torch.empty(2, 3) @ torch.empty(3, 5)
    assert fake_tensor.is_fake(product)
    assert product.shape == (2, 5)


@emulate("gtx1660")
def test_emulation_goes_on_after_fake_tensors():
    check_fakes(fake_tensor.FakeTensorMode())
    assert long_sum() == 2048


@needs_cpp_mode
def test_cpp_fake_tensors_work_between_emulations():
    for _ in range(2):
        with emulate("gtx1660"):
            assert long_sum() == 2048
        check_fakes(fake_tensor.CppFakeTensorMode())
        assert long_sum() == 4096


@needs_cpp_mode
@emulate("gtx1660")
def test_cpp_fake_tensors_are_refused_inside_one():
    with pytest.raises(UnsupportedError, match="CppFakeTensorMode"):
        check_fakes(fake_tensor.CppFakeTensorMode())
    assert long_sum() == 2048
