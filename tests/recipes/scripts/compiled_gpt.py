"""Trains a small GPT as nanochat does: the model and both optimisers' steps are compiled."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEADS, LENGTH = 64, 64, 2, 16


def norm(x):
    return F.rms_norm(x, (x.size(-1),))


def rotated(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    return torch.cat([first * cos + second * sin, second * cos - first * sin], -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x, angles):
        q, k, v = self.qkv(norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (norm(rotated(each, angles)).to(v.dtype) for each in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(norm(x))).square())


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, False)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        frequencies = 1e4 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        self.register_buffer("angles", torch.outer(torch.arange(LENGTH), frequencies))

    def forward(self, tokens, targets):
        x = norm(self.embedding(tokens))
        for block in self.blocks:
            x = block(x, self.angles)
        logits = 15 * torch.tanh(self.head(norm(x)).float() / 15)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.compile(dynamic=False, fullgraph=True)
def muon_update(weight, gradient, momentum, rate):
    momentum.lerp_(gradient, 0.05)
    x = gradient.lerp(momentum, 0.95).bfloat16()
    x = x / (x.norm() + 1e-6)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    weight.sub_(rate * x)


class Muon(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                muon_update(weight, weight.grad, momentum, torch.tensor(group["lr"]))


torch.manual_seed(0)
torch.set_float32_matmul_precision("high")
model = GPT().cuda()
adam = torch.optim.AdamW([model.embedding.weight, model.head.weight], 4e-3, betas=(0.8, 0.95))
muon = Muon(model.blocks.parameters(), {"lr": 0.02})
adam_step, fast = torch.compile(adam.step), torch.compile(model, dynamic=False)
for _ in range(6):
    text = (torch.randint(WORDS, (4, 1)) + torch.arange(LENGTH + 1)).remainder(WORDS).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = fast(text[:, :-1], text[:, 1:])
    loss.backward()
    adam_step()
    muon.step()
    model.zero_grad()
    print(f"loss {loss.item():.3f}")
