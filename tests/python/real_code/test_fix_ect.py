"""locuslab/ect#13: with a fixed loss scale, consistency tuning in fp16 ends in NaN."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F

from amp_regress import emulate

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")

STEPS_PER_STAGE = 4
STEPS = 11 * STEPS_PER_STAGE


class Denoiser(torch.nn.Module):
    """EDM's preconditioning, around a network that is cast to `dtype` by hand."""

    def __init__(self):
        super().__init__()
        shapes = [(4, 16), (16, 16), (16, 3)]
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(*shape, 3) for shape in shapes)

    def forward(self, noisy, sigma, dtype):
        variance = sigma**2 + 0.25
        level = (sigma.log() / 4).expand(-1, 1, 8, 8)
        x = torch.cat([noisy / variance.sqrt(), level], 1).to(dtype)
        for index, layer in enumerate(self.layers):
            x = F.silu(F.group_norm(x, 4)) if index else x
            x = F.conv2d(x, layer.weight.to(dtype), layer.bias.to(dtype), padding=1)
        return 0.25 / variance * noisy + 0.5 * sigma / variance.sqrt() * x.float()


def noise_levels(images):
    return (2 * torch.randn(len(images), 1, 1, 1, device=images.device) - 1.1).exp()


@pytest.fixture(scope="module")
def pretrained():
    torch.manual_seed(0)
    images = F.interpolate(2 * torch.rand(16, 3, 2, 2) - 1, 8, mode="bilinear")
    network = Denoiser()
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(100):
        t = noise_levels(images)
        error = network(images + t * torch.randn_like(images), t, torch.float32) - images
        optimizer.zero_grad()
        ((1 / t**2 + 4) * error**2).mean().backward()
        optimizer.step()
    return network, images


class Training:
    def __init__(self, pretrained, fixed, loss_scale=1000, dtype=torch.float16):
        self.network, self.images = copy.deepcopy(pretrained[0]).cuda(), pretrained[1].cuda()
        self.optimizer = torch.optim.RAdam(self.network.parameters(), 1e-4)
        self.scaler = torch.cuda.amp.GradScaler() if fixed else None
        self.loss_scale, self.dtype = loss_scale, dtype

    def loss(self, stage):
        x, t = self.images, noise_levels(self.images)
        r = (t * (1 - (1 + 8 * torch.sigmoid(-t)) / 2 ** (stage + 1))).clamp_min(0)
        noise = torch.randn_like(x)
        student = self.network(x + t * noise, t, self.dtype)
        with torch.no_grad():
            teacher = torch.where(r > 0, self.network(x + r * noise, r, self.dtype), x)
        return ((student - teacher).flatten(1).norm(dim=1) / (t - r).flatten()).mean()

    def step(self, step):
        torch.manual_seed(step)
        self.optimizer.zero_grad()
        loss = self.loss(step // STEPS_PER_STAGE)
        if self.scaler:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            (loss * self.loss_scale).backward()
            for parameter in self.network.parameters():
                parameter.grad /= self.loss_scale
            self.optimizer.step()
        return loss.item()

    def run(self, steps):
        return [self.step(step) for step in steps]

    def save(self):
        state = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        if self.scaler:
            state["gradscaler_state"] = self.scaler.state_dict()
        torch.save(state, file := io.BytesIO())
        return file.getvalue()

    def load(self, saved):
        state = torch.load(io.BytesIO(saved), map_location="cuda")
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scaler and "gradscaler_state" in state:
            self.scaler.load_state_dict(state["gradscaler_state"])
        return self


@pytest.fixture(autouse=True)
def _emulated():
    with emulate("a100"):
        yield


def test_a_fixed_scale_trains_well_and_then_turns_nan(pretrained):
    losses = Training(pretrained, fixed=False).run(range(STEPS))
    assert all(map(math.isfinite, losses[: STEPS // 3]))
    assert math.isnan(losses[-1])


def test_the_scaler_keeps_it_close_to_fp32(pretrained):
    training = Training(pretrained, fixed=True)
    losses = training.run(range(STEPS))
    control = Training(pretrained, fixed=False, dtype=torch.float32).run(range(STEPS))
    assert sum(losses[-10:]) == pytest.approx(sum(control[-10:]), rel=0.2)
    assert training.scaler.get_scale() < 1000


def test_the_scaler_overrides_the_fixed_scale(pretrained):
    runs = [Training(pretrained, True, loss_scale).run(range(8)) for loss_scale in (1, 1e9)]
    assert runs[0] == runs[1]


def test_a_resumed_run_needs_the_scalers_state_to_repeat_itself(pretrained):
    first, rest = range(28), range(28, 34)
    training = Training(pretrained, fixed=True)
    training.run(first)
    with_state = training.save()
    scaler, training.scaler = training.scaler, None
    older = training.save()
    training.scaler = scaler
    uninterrupted = training.run(rest)

    assert Training(pretrained, fixed=True).load(with_state).run(rest) == uninterrupted
    without_state = Training(pretrained, fixed=True).load(older).run(rest)
    assert all(map(math.isfinite, without_state))
    assert without_state != uninterrupted
