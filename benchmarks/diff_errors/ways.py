"""Trains a network in one of many equivalent ways, and traces it as `check --trace-ops` does."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from networks import Family
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_regress._core import comparing, diagnosis
from amp_regress._script.inside.op_tracer import ScriptOpTracer
from amp_regress._script.inside.run import ScriptRun, gpu_of

STEPS = 4


@dataclasses.dataclass(frozen=True)
class Task:
    """What both runs of a pair share."""

    family: Family
    seed: int
    uses_adam: bool
    clips: bool


@dataclasses.dataclass(frozen=True)
class Way:
    """Choices that only change the rounding."""

    gpu: str = "a100"
    precision: str = "bfloat16"
    fused_attention: bool = False
    micro_batches: int = 1
    checkpoints: bool = False
    optimizer: str = "foreach"
    loss_scale: float = 128
    compiles: bool = False


@dataclasses.dataclass
class Plant:
    """A change. It may alter the model, and the optimiser's groups by parameter name."""

    in_model: Callable[[nn.Module], None] = lambda model: None
    in_groups: Callable[[dict[str, Any]], None] = lambda groups: None


def train(task: Task, way: Way, plant: Plant) -> None:
    torch.manual_seed(task.seed)
    model = task.family.build(way.fused_attention).cuda()
    plant.in_model(model)
    for block in model.modules() if way.checkpoints else ():
        if type(block).__name__ == task.family.blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    rate = 1e-3 if task.uses_adam else 0.05
    groups = {
        name: {"params": [parameter], "lr": rate, "weight_decay": 0.01}
        for name, parameter in model.named_parameters()
    }
    plant.in_groups(groups)
    kind: Any = (
        torch.optim.AdamW if task.uses_adam else functools.partial(torch.optim.SGD, momentum=0.9)
    )
    kernel = {"foreach": False} if way.optimizer == "loop" else {way.optimizer: True}
    optimizer = kind(groups.values(), **kernel)
    is_narrow = way.precision.endswith("16")
    torch.backends.cuda.matmul.allow_tf32 = way.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = way.precision == "tf32"
    scaler = torch.GradScaler(init_scale=way.loss_scale, enabled=way.precision == "float16")
    forward = torch.compile(model) if way.compiles else model
    generator = torch.Generator().manual_seed(task.seed)
    for _ in range(STEPS):
        inputs, labels = (each.cuda() for each in task.family.batch(generator))
        optimizer.zero_grad()
        for x, y in zip(*(each.chunk(way.micro_batches) for each in (inputs, labels)), strict=True):
            dtype = getattr(torch, way.precision) if is_narrow else None
            with torch.autocast("cuda", dtype, enabled=is_narrow):
                output = forward(x)
                logits = getattr(output, "logits", output).flatten(0, -2)
                loss = F.cross_entropy(logits, y.flatten(), reduction="sum") / labels.numel()
            torch.autograd.backward(scaler.scale(loss))
        if task.clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()


def traced(task: Task, way: Way, plant: Plant | None = None) -> comparing.StoredRun:
    parts: list[bytes] = []
    with ScriptRun(gpu_of(way.gpu), diagnosis.WatchOptions([], True), None) as run:
        run.last_listeners.append(tracer := ScriptOpTracer(run, parts.append))
        run.observe()
        train(task, way, plant or Plant())
        run.finish(False)
        tracer.close()
    return comparing.StoredRun(b"".join(parts), "run")
