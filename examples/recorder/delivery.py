"""A model of delivery times, in seconds, that predicts each one's mean and variance."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

import amp_regress

Batch = dict[str, torch.Tensor]


def gpu() -> contextlib.AbstractContextManager[object]:
    """The machine's own, or else an emulated one."""
    return contextlib.nullcontext() if torch.cuda.is_available() else amp_regress.emulate("a100")


def draw_batch() -> Batch:
    """Long routes take longer, and vary by several minutes."""
    route = torch.rand(64, 4)
    distance = route.mean(1)
    return {"route": route, "seconds": 600 * distance + 500 * distance * torch.randn(64)}


class Variance(nn.Linear):
    """Squares a standard deviation. In fp16 that overflows once the model has learnt one of 256."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        deviation = super().forward(input)
        return deviation * deviation + 100


class DeliveryTime(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU())
        self.mean = nn.Linear(32, 1)
        self.variance = Variance(32, 1)

    def forward(self, route: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.body(route)
        return self.mean(features).squeeze(1), self.variance(features).squeeze(1)


def make_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: GradScaler,
    on_loss: Callable[[torch.Tensor], None] = lambda loss: None,
) -> Callable[[Batch], torch.Tensor]:
    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast("cuda", torch.float16):
            mean, variance = model(batch["route"].cuda())
            error = batch["seconds"].cuda() - mean
            loss: torch.Tensor = (variance.log() + error.square() / variance).mean() / 2
        on_loss(loss)
        optimizer.zero_grad()
        scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def build() -> tuple[DeliveryTime, torch.optim.Optimizer, GradScaler]:
    model = DeliveryTime().cuda()
    return model, torch.optim.AdamW(model.parameters(), lr=2e-3), GradScaler()
