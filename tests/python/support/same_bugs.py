"""The bugs of four scenarios as models that any loop can train. As a script, it trains one."""

import sys

import torch
from torch import nn
from torch.nn import functional

STEPS, BATCH = 20, 32


class Classifier(nn.Module):
    is_fp16, rate, weight = True, 0.3, 1

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x, y):
        return {"loss": self.weight * functional.cross_entropy(self.fc2(self.hidden(x)), y)}

    def hidden(self, x):
        return self.fc1(x).relu()

    def after_backward(self):
        pass

    def share_of_rate(self, position):
        return 1

    def optimizers_of_its_own(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate / self.weight)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, self.share_of_rate)

    def examples(self):
        x = torch.randn(STEPS * BATCH, 16)
        return x, x[:, :4].argmax(1)

    def dataset(self):
        return [{"x": x, "y": y} for x, y in zip(*self.examples(), strict=True)]


class Scores(nn.Module):
    def forward(self, x):
        keys = (x + 50).view(-1, 8, 32)
        return torch.bmm(keys, keys.mT).div(1e4).softmax(-1).bmm(keys - 50).flatten(0, 1)


class ScoreOverflow(Classifier):
    def __init__(self):
        super().__init__()
        self.attention = Scores()

    def hidden(self, x):
        return self.attention(self.fc1(x))


class EarlyClipping(Classifier):
    def after_backward(self):
        norm = sum(each.grad.square().sum().item() for each in self.parameters()) ** 0.5
        for each in self.parameters() if norm > 1 else ():
            each.grad.mul_(1 / norm)


class EagerSchedule(Classifier):
    """The scaler skips about eight steps, and by then the rate has decayed."""

    rate, weight = 1, 1024

    def share_of_rate(self, position):
        return 1 if position < 7 else 0.01


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.tensor([[1, 2, 2], [2, 1, -2], [-2, 2, -1]]) / 3)

    def forward(self, points):
        return torch.mm(points, self.matrix)


class Registration(Classifier):
    is_fp16, rate = False, 1

    def __init__(self):
        super().__init__()
        del self.fc1, self.fc2
        self.rotation, self.translation = Rotation(), nn.Parameter(torch.zeros(3))

    def forward(self, x, y):
        return {"loss": (self.rotation(x) + self.translation - y).square().mean()}

    def examples(self):
        points = 1000 * torch.randn(STEPS * BATCH, 3)
        rotated = (points[:, :, None] * self.rotation.matrix).sum(1)
        return points, rotated + 0.1 + 0.01 * torch.randn_like(points)


def training(kind):
    model = kind()
    batches = torch.utils.data.DataLoader(model.dataset(), BATCH)
    optimizer, scheduler = model.cuda().optimizers_of_its_own()
    scaler = torch.amp.GradScaler(enabled=model.is_fp16)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=model.is_fp16):
            loss = model(x.cuda(), y.cuda())["loss"]
        scaler.scale(loss).backward()
        model.after_backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return loss

    return model, step, batches


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    model, step, batches = training(globals()[sys.argv[1]])
    for batch in batches:
        step(**batch)
