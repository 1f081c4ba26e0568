"""What `watch`, with its fp32 shadow and its findings, adds to an emulated training step.

    python benchmarks/watch_cost.py [--rounds 3]

It compares the process's CPU time with and without, in turns: over the first two steps, which are
both examined, and over 100. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import amp_regress

MOST_RATIOS = {2: 2.0, 100: 1.25}
"""By the number of steps."""

Workload = tuple[nn.Module, torch.Tensor]


def transformer() -> Workload:
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.Sequential(body, nn.Linear(128, 512)), torch.randn(4, 64, 128)


def convolutional() -> Workload:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers), torch.randn(8, 3, 16, 16)


def seconds(
    build: Callable[[], Workload], dtype: torch.dtype, is_pure: bool, steps: int, watched: bool
) -> float:
    torch.manual_seed(0)
    model, inputs = build()
    if is_pure:
        model, inputs = model.to(dtype), inputs.to(dtype)
    optimizer = torch.optim.AdamW(model.cuda().parameters(), 1e-5)
    scaler = torch.GradScaler(init_scale=1024, enabled=dtype == torch.float16)
    start = time.process_time()
    with amp_regress.watch(model) if watched else contextlib.nullcontext():
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=not is_pure):
                loss = model(inputs).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    is_missed = False
    print("| Model, on an emulated A100 | Step, ms | An examined step | 100 steps |")
    print("| --- | --- | --- | --- |")
    for build in (transformer, convolutional):
        for name, dtype, is_pure in (
            ("bf16 autocast", torch.bfloat16, False),
            ("fp16 autocast", torch.float16, False),
            ("bf16 weights", torch.bfloat16, True),
        ):
            ratios = []
            for steps, most in MOST_RATIOS.items():
                with amp_regress.emulate("a100"):
                    rounds = [
                        [seconds(build, dtype, is_pure, steps, on) for on in (False, True)]
                        for _ in range(options.rounds)
                    ]
                plain, watched = (min(times) for times in zip(*rounds, strict=True))
                is_missed = is_missed or watched > most * plain
                ratios.append(f"{watched / plain:.2f}x")
            row = [f"{build.__name__}, {name}", f"{1000 * plain / steps:.1f}", *ratios]
            print(f"| {' | '.join(row)} |", flush=True)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
