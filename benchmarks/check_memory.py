"""Measures how the memory of `watch` and of `amp.check` grows with the steps.

Run it with `pytest -s benchmarks/check_memory.py`.
"""

import os
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

import amp_regress

STEPS = 10_000
WARM_UP = 1_000
# A step of a trace takes about 100 bytes. A list of them may have room for twice its length.
MOST_BYTES_PER_STEP = 300


def resident_bytes() -> int:
    """Without the pages of files: a scaler's first overflow runs code that was not loaded yet."""
    _, resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[:3])
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")


class Growth:
    """Notes the memory at two steps of each run, and says how it grew between them."""

    def __init__(self) -> None:
        # A check rolls back whatever the step can reach, but not a file.
        self._reader, self._writer = os.pipe()

    def note(self, step: int) -> None:
        if step in (WARM_UP, STEPS):
            os.write(self._writer, f"{resident_bytes()} ".encode())

    def bytes_per_step(self) -> list[float]:
        sizes = list(map(int, os.read(self._reader, 4096).split()))
        pairs = zip(sizes[::2], sizes[1::2], strict=True)
        return [round((late - early) / (STEPS - WARM_UP), 1) for early, late in pairs]


def training(growth: Growth) -> tuple[nn.Module, Callable[[], Tensor]]:
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), GradScaler()
    steps = 0

    def step() -> Tensor:
        nonlocal steps
        optimizer.zero_grad()
        inputs, labels = torch.randn(16, 8).cuda(), torch.randint(4, (16,)).cuda()
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        torch.autograd.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()
        steps += 1
        growth.note(steps)
        return loss

    return model, step


@pytest.mark.usefixtures("amp")
def test_watch() -> None:
    growth = Growth()
    model, step = training(growth)
    with amp_regress.watch(model):
        for _ in range(STEPS):
            step()
    (grown,) = growth.bytes_per_step()
    print(f"\nwatch: {grown} bytes a step")
    assert grown < MOST_BYTES_PER_STEP


def test_check(amp: amp_regress.Gate) -> None:
    growth = Growth()
    amp.check(*training(growth), steps=STEPS)
    watched, control = growth.bytes_per_step()
    print(f"\namp.check: {watched} bytes a step in the watched run, {control} in the fp32 run")
    assert max(watched, control) < MOST_BYTES_PER_STEP
