"""Trains a small Gated DeltaNet from flash-linear-attention, on sequences that count upward."""

import torch
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

torch.manual_seed(0)
config = GatedDeltaNetConfig(
    vocab_size=64, hidden_size=64, num_hidden_layers=1, num_heads=2, head_dim=32
)
model = GatedDeltaNetForCausalLM(config).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(3):
    tokens = (torch.randint(64, (2, 1)) + torch.arange(100)).cuda() % 64
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
