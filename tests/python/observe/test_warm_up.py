"""A run that ends during its warm-up gets the verdict of the whole run, or says what it lacks."""

import functools

import pytest
import torch
from test_opaque_updates import SignDescent
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from amp_regress import emulate, watch

# The default beta2 and weight decay act as 1 in bf16, which is another finding.
ADAM = functools.partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0)
OPTIMIZERS = {
    "foreach": ADAM,
    "fused": functools.partial(ADAM, fused=True),
    "opaque": lambda weights, lr: SignDescent(weights, {"lr": lr}),
}


def linear(optimizer):
    return LambdaLR(optimizer, lambda step: step / 200)


def watched(steps, rate, schedule=linear, make_optimizer=ADAM, has_adapter=False):
    torch.manual_seed(0)
    with emulate("a100"):
        layers = [torch.nn.Linear(256, 256, bias=False) for _ in range(2)]
        if has_adapter:
            torch.nn.init.zeros_(layers[1].weight)
        model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
        optimizer = make_optimizer(model.parameters(), lr=rate)
        scheduler = schedule(optimizer)
        with watch(model) as seen:
            for _ in range(steps):
                x = torch.randn(8, 256).to(layers[0].weight)
                (model(x) - x).float().square().mean().backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return seen


def kinds(seen):
    return [finding.kind for finding in seen.findings]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize(("rate", "expected"), [(1e-2, []), (1e-5, ["lost_updates"])])
def test_updates_are_judged_at_the_full_rate(optimizer, steps, rate, expected):
    assert kinds(watched(steps, rate, make_optimizer=OPTIMIZERS[optimizer])) == expected


def test_one_cycle_is_judged_at_its_peak():
    schedule = functools.partial(OneCycleLR, max_lr=1e-2, total_steps=1000, div_factor=1000)
    assert kinds(watched(3, 1e-2, schedule)) == []


@pytest.mark.parametrize(
    ("rate", "factor"),
    [
        pytest.param(1e-2, lambda step: 1e-3, id="stays low"),
        pytest.param(1e-2, lambda step: 1e-3 / (1 + step), id="decays"),
        pytest.param(1e-2, lambda step: 1e-3 * min(step, 1), id="stops short"),
        pytest.param(1.0, lambda step: 1e-6 * step, id="holds the real rate"),
    ],
)
def test_a_rate_that_is_not_on_its_way_to_the_full_one_is_no_excuse(rate, factor):
    seen = watched(5, rate, lambda optimizer: LambdaLR(optimizer, factor))
    assert kinds(seen) == ["lost_updates"]


def test_weights_that_have_had_no_update_are_not_called_sound():
    """The first rate is 0, and the first layer has no gradient until the second has moved."""
    early = watched(2, 1e-5, has_adapter=True)
    assert kinds(early) == []
    assert "Not checked: whether updates are rounded away" in repr(early)
    assert "such as those of 0," in repr(early)
    assert kinds(watched(3, 1e-5, has_adapter=True)) == ["lost_updates"]
    assert "Not checked" not in repr(watched(3, 1e-2, has_adapter=True))


def test_weights_that_never_move_are_not_awaited_for_ever():
    assert "Not checked" in repr(watched(4, 0.0))
    assert "Not checked" not in repr(watched(5, 0.0))
