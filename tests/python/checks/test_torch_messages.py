"""Holds the core's table of PyTorch's messages against the installed release."""

import pytest
import torch

from amp_regress._core import diagnosis


def scaled_backward(dtype=torch.float32):
    weight = torch.ones(2, dtype=dtype, requires_grad=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2)
    scaler.scale(weight.sum()).backward()
    return scaler, torch.optim.SGD([weight])


def calling(*names, dtype=torch.float32):
    def provoke():
        scaler, optimizer = scaled_backward(dtype)
        for name in names:
            scaler.update() if name == "update" else getattr(scaler, name)(optimizer)

    return provoke


def putting_deterministically():
    torch.use_deterministic_algorithms(True)
    try:
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)


PROVOCATIONS = [
    ("scaler_not_updated", calling("step", "step")),
    ("scaler_not_updated", calling("step", "unscale_")),
    ("scaler_never_stepped", calling("update")),
    ("fp16_gradients", calling("unscale_", dtype=torch.float16)),
    ("unscaled_already", calling("unscale_", "unscale_")),
    ("number_does_not_fit", lambda: torch.ones(2).half().masked_fill(torch.ones(2) > 0, -1e9)),
    ("no_graph", lambda: torch.ones(()).backward()),
    ("not_deterministic", putting_deterministically),
]


@pytest.mark.parametrize(("name", "provoke"), PROVOCATIONS, ids=[x for x, _ in PROVOCATIONS])
def test_pytorch_still_says_it(name, provoke):
    with pytest.raises((RuntimeError, ValueError, AssertionError)) as raised:
        provoke()
    found = diagnosis.torch_messages_in(str(raised.value))
    assert [each for each in found if found[each]] == [name]


def test_each_message_is_provoked():
    assert set(diagnosis.torch_messages_in("")) == {name for name, _ in PROVOCATIONS}
