"""Updates that a loop works out itself, or gets wrong around its optimiser."""

import pytest
import torch
from reported_loops import BF16, classes
from torch import nn
from torch.nn import functional

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


class ByHand(torch.optim.Optimizer):
    def __init__(self, parameters, update):
        super().__init__(parameters, {})
        self.update = update

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.update(weight, self.state[weight])


def kinds_found(model, optimizer, logits_of=lambda x: x):
    with amp_regress.watch(model) as watch:
        for x, y in classes(6):
            optimizer.zero_grad()
            functional.cross_entropy(logits_of(model(x.to(BF16))).float(), y).backward()
            optimizer.step()
    return [each.kind for each in watch.findings]


def keeps_a_copy(weight, state):
    state["wide"] = weight.float() - 1e-5 * weight.grad.sign()
    weight.copy_(state["wide"])


def keeps_master_weights(weight, state):
    state["wide"] = state.get("wide", weight).float() - 1e-5 * weight.grad.sign()
    weight.copy_(state["wide"])


def probes_and_returns(weight, state):
    direction = weight.grad.sign()
    weight.add_(direction, alpha=1e-2)
    weight.sub_(direction, alpha=1e-2)
    weight.sub_(direction, alpha=1e-5)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (keeps_a_copy, ["lost_updates"]),
        (keeps_master_weights, []),
        (probes_and_returns, ["lost_updates"]),
    ],
)
def test_only_master_weights_make_a_lost_update_good(update, expected):
    model = nn.Linear(16, 4).cuda().to(BF16)
    assert kinds_found(model, ByHand(model.parameters(), update)) == expected


def test_a_bias_that_the_softmax_ignores_loses_only_noise():
    model = nn.Linear(16, 4, bias=False).cuda().to(BF16)
    model.shift = nn.Parameter(torch.ones(1, dtype=BF16))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    assert not kinds_found(model, optimizer, lambda logits: logits + model.shift)


@pytest.mark.parametrize("clearing", [None, {"set_to_none": True}, {"set_to_none": False}])
def test_an_overflow_that_is_never_cleared(clearing):
    model = nn.Linear(16, 4).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.GradScaler(init_scale=2**24)
    with amp_regress.watch(model) as watch:
        for x, y in classes(4):
            for _ in range(2):
                with torch.autocast("cuda", torch.float16):
                    scaler.scale(functional.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            if clearing:
                optimizer.zero_grad(**clearing)
    assert [each.code for each in watch.findings] == ["scaler.step(optimizer)"] * (not clearing)


def test_a_critics_gradients_are_cleared_after_the_generator_has_added_to_them():
    models = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)).cuda()
    optimizers = [torch.optim.SGD(each.parameters()) for each in reversed(models)]
    scaler = torch.GradScaler(init_scale=2**24)
    with amp_regress.watch(models) as watch:
        for x, y in classes(4):
            for optimizer in optimizers:
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.float16):
                    scaler.scale(functional.cross_entropy(models(x), y)).backward()
                scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**22
    assert not watch.findings


def test_a_backbone_with_a_far_smaller_learning_rate_still_counts():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)).cuda().to(BF16)
    groups = [{"params": model[0].parameters(), "lr": 1e-5}, {"params": model[1].parameters()}]
    optimizer = torch.optim.Adam(groups, 1e-2, betas=(0.9, 0.95))
    assert kinds_found(model, optimizer) == ["lost_updates"]
