"""Bugs that a look at the first step's gradients, or at twenty steps' losses, would not show."""

from pathlib import Path

import pytest
import torch
from loops import labelled, mlp, training
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import amp_regress
from amp_regress._checks.gate import CheckFailed, Options


@pytest.fixture
def gate():
    torch.manual_seed(0)
    with amp_regress.emulate("a100") as emulation:
        options = Options("loop", "pytest", Path(), False, "off", True, False)
        yield amp_regress.Gate(emulation.gpu, None, options)


def times_in_16_bits(factor, x):
    """Only its gradient."""
    if x.dtype != torch.float32 and x.requires_grad:
        x = x.clone()
        x.register_hook(lambda gradient: gradient * factor)
    return x.clone()


def spoil(module, factor):
    module.register_forward_hook(lambda _, __, output: times_in_16_bits(factor, output))


class Magnifying(nn.Module):
    """It calls no modules, so only its functions' results can be matched."""

    def __init__(self, factor, checkpoints):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(16))
        self.factor, self.checkpoints = factor, checkpoints

    def block(self, x, weight):
        x = functional.batch_norm(functional.linear(x, weight), None, None, training=True)
        return functional.relu(x, inplace=True)

    def forward(self, x):
        for layer in self.layers:
            if self.checkpoints:
                x = checkpoint(self.block, x, layer.weight, use_reentrant=False)
            else:
                x = self.block(x, layer.weight)
        return times_in_16_bits(self.factor, x)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_model_that_magnifies_rounding_is_held_to_a_narrow_bound(gate, checkpoints):
    def check(factor, **options):
        options["allow"] = "rounding_error"  # The shadow rightly finds that it magnifies.
        torch.manual_seed(0)
        loop = training(Magnifying(factor, checkpoints), torch.bfloat16, scaled=False)
        return gate.check(
            loop.model, loop.step, labelled(), steps=2, max_divergence=None, **options
        )

    assert check(1, max_gradient_error=100).gradient_errors[0].error > 0.4
    errors = check(1).gradient_errors
    assert {each.bound for each in errors} == {0.1}
    with pytest.raises(CheckFailed, match="16 of 16 modules"):
        check(-1)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 4).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 4, bias=False), nn.Linear(4, 4, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("rate", [1e-3, 1e-6])
@pytest.mark.parametrize("factor", [-1, 0.75])
def test_gradients_behind_a_layer_of_zeros_are_compared_however_small(gate, rate, factor):
    model = Lora()
    loop = training(model, torch.bfloat16, optimizer=torch.optim.Adam(model.parameters(), rate))
    gate.check(model, loop.step, labelled(), steps=3)
    spoil(model.down, factor)
    with pytest.raises(CheckFailed, match=r"(?s)in the last step, the gradients of 1 .*: down"):
        gate.check(model, loop.step, labelled(), steps=3)


def test_a_module_that_was_never_compared_is_named(gate):
    loop = training(Lora(), torch.bfloat16)
    gate.check(loop.model, loop.step, labelled(), steps=1)
    assert "NOT COMPARED, without a gradient in fp32 either: down" in gate._verdicts[0]["notes"]


def test_a_bug_that_the_count_of_steps_switches_on_is_caught(gate):
    loop, calls = training(mlp(), torch.bfloat16), [0]
    loop.model[0].register_forward_hook(lambda _, __, x: times_in_16_bits(1 - (calls[0] > 2), x))

    def step(batch):
        calls[0] += 1
        return loop.step(batch)

    gate.check(loop.model, step, labelled(), steps=2)
    with pytest.raises(CheckFailed, match="in the last step"):
        gate.check(loop.model, step, labelled(), steps=4)
    assert calls == [0]


def test_trained_parameters_outside_the_model_are_compared(gate):
    model, head, gain = mlp().cuda(), nn.Linear(4, 4).cuda(), nn.Parameter(torch.ones(4).cuda())
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters(), gain])

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(head(model(x)) * gain, y)
        loss.backward()
        optimizer.step()

    errors = gate.check(model, step, labelled(), steps=2).gradient_errors
    outside = {"the Linear beside the model", "the [4] parameter beside the model"}
    assert {each.module for each in errors} == {"0", "2", *outside}
    spoil(head, -1)
    with pytest.raises(CheckFailed, match="the Linear beside the model"):
        gate.check(model, step, labelled(), steps=2)


class Patience:
    def __init__(self):
        self.waited = 0

    def step(self):
        self.waited += 1

    def state_dict(self):
        return {"waited": self.waited}

    def load_state_dict(self, state):
        self.waited = state["waited"]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda o: lr_scheduler.MultiStepLR(o, [30_000]), "the learning-rate scheduler"),
        (
            lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(o, 30_000)]),
            "the learning-rate scheduler",
        ),
        (lambda _: Patience(), "the Patience"),
    ],
)
def test_a_checkpoint_must_hold_state_that_matters_only_much_later(gate, make, name):
    loop = training(mlp(), torch.bfloat16, scaled=False)
    helper = make(loop.optimizer)

    def step(batch):
        loss = loop.step(batch)
        helper.step()
        return loss

    def check(*parts):
        def load(path):
            for part, state in zip(parts, torch.load(path), strict=True):
                part.load_state_dict(state)

        def save(path):
            torch.save([part.state_dict() for part in parts], path)

        gate.check(loop.model, step, labelled(), steps=4, save=save, load=load)

    check(loop.model, loop.optimizer, helper)
    with pytest.raises(CheckFailed, match=f"did not bring back: {name}\n"):
        check(loop.model, loop.optimizer)


def test_a_scheduler_that_load_builds_again_is_not_lost(gate):
    loop = training(mlp(), torch.bfloat16, scaled=False)
    scheduler = lr_scheduler.MultiStepLR(loop.optimizer, [30_000])

    def step(batch):
        loss = loop.step(batch)
        scheduler.step()
        return loss

    def save(path):
        torch.save(
            [loop.model.state_dict(), loop.optimizer.state_dict(), scheduler.last_epoch], path
        )

    def load(path):
        nonlocal scheduler
        weights, state, epoch = torch.load(path)
        loop.model.load_state_dict(weights)
        loop.optimizer.load_state_dict(state)
        scheduler = lr_scheduler.MultiStepLR(loop.optimizer, [30_000], last_epoch=epoch - 1)

    gate.check(loop.model, step, labelled(), steps=4, save=save, load=load)
    assert not gate._verdicts[0]["reasons"]


class Masked(nn.Linear):
    def __init__(self, mask):
        super().__init__(8, 6)
        self.mask, self.hidden = mask, torch.arange(6) >= 4
        self.register_buffer("added", self.hidden.half() * -5e4)

    def forward(self, x):
        return self.mask(self, super().forward(x))


MASKS = {
    "masked_fill": lambda m, x: x.masked_fill(m.hidden, -5e4) + x,
    "in place": lambda m, x: x.masked_fill_(m.hidden, -50_000),
    "where": lambda m, x: torch.where(m.hidden, -6e4, x),
    "product": lambda m, x: x + m.hidden.to(x.dtype) * -5e4,
    "buffer": lambda m, x: x + m.added,
    "fp32, then cast": lambda m, x: x.float().masked_fill(m.hidden, -5e4).to(x.dtype),
    "ahead of logsumexp": lambda m, x: x - x.masked_fill(m.hidden, -5e4).logsumexp(1, True),
    "for a minimum": lambda m, x: x - x.masked_fill(m.hidden, 5e4).amin(1, keepdim=True),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_has_no_headroom_to_lose(gate, mask):
    loop = training(Masked(MASKS[mask]), init_scale=256)
    assert gate.check(loop.model, loop.step, labelled(), steps=2).headroom.bits > 10


def test_values_as_large_as_a_mask_still_count(gate):
    def mask(module, x):
        return x.masked_fill(module.hidden, -5e4) + (x - 220) * 227 / 5e4

    loop = training(Masked(mask), init_scale=256)
    with pytest.raises(CheckFailed, match=r"the headroom is 0\.4 bits"):
        gate.check(loop.model, loop.step, labelled(), steps=2)
