"""Accumulates gradients over micro-batches whose sequences have unequal lengths."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--micro-batches", type=int, default=1)
parts = parser.parse_args().micro_batches

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 50)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
is_padding = torch.arange(24) >= torch.arange(3, 25, 3)[:, None]

for _ in range(4):
    tokens = torch.randint(50, (8, 24))
    labels = tokens.roll(-1, 1).masked_fill(is_padding, -100)
    optimizer.zero_grad()
    for x, y in zip(tokens.cuda().chunk(parts), labels.cuda().chunk(parts), strict=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten()) / parts
        torch.autograd.backward(loss)
    optimizer.step()
