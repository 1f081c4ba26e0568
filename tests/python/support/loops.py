"""Small training loops, written as for a GPU. Build them inside `amp_regress.emulate`."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def labelled(count=4, size=1.0):
    return [
        (size * torch.randn(16, 8).cuda(), torch.randint(4, (16,)).cuda()) for _ in range(count)
    ]


class Square(nn.Module):
    """Overflows in fp16 from 256 on. It takes a tuple and a keyword, as real blocks do."""

    def forward(self, pair, *, weight):
        return weight * (pair[0] * pair[1]).clamp_min(1).log()


class Squaring(nn.Module):
    def __init__(self, gain=1000.0):
        super().__init__()
        self.stem, self.square, self.head = nn.Linear(8, 16), Square(), nn.Linear(16, 4)
        self.gain = gain

    def block(self, x):
        x = self.stem(x) * self.gain
        return self.square((x, x), weight=x.new_full((), 0.1))

    def forward(self, x):
        return self.head(self.block(x))


class Cancelling(nn.Module):
    """Its running sums pass 65,504 and come back, which only fp16 sums mind."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(64, 4, 3, bias=False), nn.Linear(4, 4)
        self.conv.weight.data[:, :32] = 0.5
        self.conv.weight.data[:, 32:] = -0.5

    def forward(self, x):
        return self.head(self.conv(1000 + x.repeat(1, 72).view(-1, 64, 3, 3)).flatten(1) / 100)


def training(model, dtype=torch.float16, scaled=True, optimizer=None, **scaler_options):
    model.cuda()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(enabled=scaled, **scaler_options)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype or torch.float16, enabled=dtype is not None):
            loss = functional.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return SimpleNamespace(model=model, optimizer=optimizer, scaler=scaler, step=step)
