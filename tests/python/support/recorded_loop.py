"""A small ordinary training loop, with and without a Recorder."""

import copy
import random

import numpy as np
import torch
from torch import nn

# Past fp16's 65,504, so autocast's first cast overflows.
OUTLIER = 1e5


def small_model():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Tanh(), nn.Linear(8, 1)
    )


def batch_of(number, size=1.0):
    generator = torch.Generator().manual_seed(number)
    x = torch.randn(16, 4, generator=generator)
    return {"x": x * size, "targets": [(x.sum(1, keepdim=True) / 4,)]}


class Loop:
    """Accumulates, clips, schedules, draws from every generator and changes its batch in place."""

    def __init__(self, device="cpu", scaled=True, micro_batches=2, wrap=lambda m: m, **options):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.device = device
        self.module = small_model().to(device)
        self.model = wrap(self.module)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **{"lr": 0.01} | options)
        self.scaler = torch.amp.GradScaler(device, 2.0**10, growth_interval=7, enabled=scaled)
        self.micro_batches = micro_batches
        self.calls = 0
        self.recorder = None

    def step(self, batch):
        if self.recorder:
            self.recorder.batch(batch)
        x = batch["x"].to(self.device).mul_(1 + 0.01 * (random.random() + np.random.rand()))
        with torch.autocast(self.device, torch.float16):
            prediction = self.model(x)
        loss = (prediction.float() - batch["targets"][0][0].to(self.device)).square().mean()
        if self.recorder:
            self.recorder.loss(loss)
        self.scaler.scale(loss / self.micro_batches).backward()
        self.calls += 1
        if self.calls % self.micro_batches == 0:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss

    def train(self, steps, outlier=False):
        """An outlier comes in each step's last micro-batch."""
        for _ in range(steps):
            self.optimizer.param_groups[0]["lr"] *= 0.99
            for index in range(self.micro_batches):
                torch.rand(3)  # As a data loader's augmentation does.
                is_outlier = outlier and index == self.micro_batches - 1
                self.step(batch_of(self.calls, OUTLIER if is_outlier else 1.0))

    def state(self):
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        return copy.deepcopy(
            {
                "parameters": {k: v.detach() for k, v in self.module.named_parameters()},
                "buffers": dict(self.module.named_buffers()),
                "optimizer": {names[key]: value for key, value in self.optimizer.state.items()},
                "scaler": self.scaler.state_dict() or None,
            }
        )


def state_in(recording):
    return {
        "parameters": recording.parameters,
        "buffers": recording.buffers,
        "optimizer": recording.optimizer_state,
        "scaler": recording.scaler_state,
    }


def assert_same(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, **options)
