"""A small GAN, whose generator can fail after its critic has been updated."""

import copy

import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, noise):
        return self.net(noise)


class Gan:
    """The generator's loss has a penalty that overflows fp16 at a large `weight`."""

    def __init__(self, n_critic=1, scalers=1):
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        self.model = nn.ModuleDict({"critic": critic, "generator": Generator()})
        self.optimizers = [
            torch.optim.Adam(each.parameters(), 0.01) for each in self.model.values()
        ]
        self.scalers = [
            torch.amp.GradScaler("cpu", 2.0 ** (4 + index), growth_interval=3)
            for index in range(scalers)
        ]
        self.n_critic = n_critic
        self.recorder = None

    def step(self, batch):
        if self.recorder:
            self.recorder.batch(batch)
        critic, generator = self.model.values()
        with torch.autocast("cpu", torch.float16):
            with torch.no_grad():
                fake = generator(torch.randn(8, 2))
            loss = critic(fake).float().mean() - critic(batch["real"]).float().mean()
        self._update(0, loss)
        if batch["number"] % self.n_critic == self.n_critic - 1:
            critic.requires_grad_(False)
            with torch.autocast("cpu", torch.float16):
                fake = generator(torch.randn(8, 2))
                penalty = (fake * batch["weight"]).float().abs().mean()
                loss = penalty - critic(fake).float().mean()
            try:
                self._update(1, loss)
            finally:
                critic.requires_grad_(True)
        return loss

    def _update(self, index, loss):
        optimizer, scaler = self.optimizers[index], self.scalers[index % len(self.scalers)]
        if self.recorder:
            self.recorder.loss(loss)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    def state(self):
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return copy.deepcopy(
            {
                "parameters": {k: v.detach() for k, v in self.model.named_parameters()},
                "buffers": dict(self.model.named_buffers()),
                "optimizers": [{names[k]: v for k, v in o.state.items()} for o in self.optimizers],
                "scalers": [scaler.state_dict() for scaler in self.scalers],
            }
        )


def gan_batch(number, weight=0.1):
    real = torch.randn(8, 2, generator=torch.Generator().manual_seed(number))
    return {"real": real, "number": number, "weight": weight}


def gan_state_in(recording):
    return {
        "parameters": recording.parameters,
        "buffers": recording.buffers,
        "optimizers": recording.optimizer_states,
        "scalers": recording.scaler_states,
    }
