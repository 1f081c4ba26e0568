"""Small PyTorch loops that fail as the five scenarios do, and two sound ones.

Each fails through its own arithmetic. Build and run them inside `amp_regress.emulate(case.gpu)`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn import functional

Loop = tuple[nn.Module, Callable[[], Tensor]]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Loop]
    gpu: str = "a100"
    steps: int = 30
    loss_scale: float = 1


def with_scaler(
    model: nn.Module,
    loss_of: Callable[[], Tensor],
    rate: float = 1e-4,
    scalings: int = 1,
    init_scale: float = 65536,
) -> Loop:
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    scaler = GradScaler(init_scale=init_scale)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = scaled = loss_of()
        for _ in range(scalings):
            scaled = scaler.scale(scaled)
        torch.autograd.backward(scaled)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return model, step


def named(**modules: nn.Module) -> nn.Sequential:
    model = nn.Sequential()
    for name, module in modules.items():
        model.add_module(name, module)
    return model.cuda()


def classifier() -> tuple[nn.Module, Callable[[], Tensor]]:
    model = named(hidden=nn.Linear(16, 32), relu=nn.ReLU(), head=nn.Linear(32, 8))
    teacher = torch.randn(16, 8).cuda()

    def loss_of() -> Tensor:
        inputs = torch.randn(32, 16).cuda()
        labels = (inputs.unsqueeze(2) * teacher).sum(1).argmax(1)
        with torch.autocast("cuda"):
            return functional.cross_entropy(model(inputs), labels, reduction="sum")

    return model, loss_of


def running_sum() -> Loop:
    """The convolution's fp16 sums pass 65,504 and would come back."""
    conv = nn.Conv2d(512, 4, 3, bias=False)
    conv.weight.data[:, :256] += 0.06
    conv.weight.data[:, 256:] -= 0.06
    model = named(conv=conv, norm=nn.GroupNorm(1, 4), head=nn.Conv2d(4, 1, 1))
    features, masks = (1000 + 100 * torch.randn(2, 512, 4, 4)).cuda(), torch.rand(2, 1, 2, 2).cuda()

    def loss_of() -> Tensor:
        with torch.autocast("cuda"):
            return functional.binary_cross_entropy_with_logits(model(features), masks)

    return with_scaler(model, loss_of)


def dead_filters() -> Loop:
    """Batch norm's backward pass divides by a tiny deviation, and overflows at any loss scale."""
    conv, norm = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)
    conv.weight.data *= 1e-3
    norm.weight.data.fill_(16)
    model = named(conv=conv, norm=norm, head=nn.Conv2d(8, 1, 1))
    images, targets = torch.randn(4, 3, 8, 8).cuda(), 100 * torch.randn(4, 1, 6, 6).cuda()

    def loss_of() -> Tensor:
        with torch.autocast("cuda"):
            return functional.mse_loss(model(images), targets, reduction="sum")

    return with_scaler(model, loss_of, rate=1e-14)


def growing_gradients() -> Loop:
    """The loss's divisor halves every fifth step, under a fixed scale of 1,000."""
    model = named(hidden=nn.Linear(16, 32), silu=nn.SiLU(), head=nn.Linear(32, 16))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    calls = 0

    def step() -> Tensor:
        nonlocal calls
        calls += 1
        optimizer.zero_grad()
        inputs = torch.randn(8, 16).cuda()
        with torch.autocast("cuda"):
            distance = (model(inputs) - inputs).square().sum(1).sqrt()
        loss: Tensor = distance.mean() * 2 ** (calls // 5)
        torch.autograd.backward(1000 * loss)
        optimizer.step()
        return loss

    return model, step


def scaled_twice() -> Loop:
    """Every step that is taken is too long by the loss scale."""
    return with_scaler(*classifier(), rate=3e-3, scalings=2)


def fp16_reduction() -> Loop:
    """The loss sums 65,536 pixels in fp16, outside autocast."""
    model = named(conv=nn.Conv2d(1, 4, 1))
    images, labels = torch.randn(1, 1, 256, 256).cuda(), torch.randint(4, (1, 256, 256)).cuda()

    def loss_of() -> Tensor:
        with torch.autocast("cuda"):
            logits = model(images)
        return functional.cross_entropy(logits, labels)

    return with_scaler(model, loss_of)


def routine_skips() -> Loop:
    """Sound. The scaler skips a few steps while it finds its scale."""
    return with_scaler(*classifier(), rate=3e-3)


class MaskedAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.softmax = nn.Linear(16, 16), nn.Softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.project(x) @ x.mT / 4
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        result: Tensor = self.softmax(scores.masked_fill(future, -torch.inf)) @ x
        return result


def causal_mask() -> Loop:
    """Sound. Its -inf is deliberate."""
    model, tokens = named(attention=MaskedAttention()), torch.randn(4, 8, 16).cuda()

    def loss_of() -> Tensor:
        with torch.autocast("cuda"):
            return functional.mse_loss(model(tokens), tokens)

    return with_scaler(model, loss_of)


CASES = [
    Case("running sum", running_sum, gpu="gtx1660"),
    Case("dead filters", dead_filters),
    Case("growing gradients", growing_gradients, steps=60, loss_scale=1000),
    Case("scaled twice", scaled_twice, steps=60),
    Case("fp16 reduction", fp16_reduction),
    Case("sound: routine skips", routine_skips),
    Case("sound: causal mask", causal_mask),
]
