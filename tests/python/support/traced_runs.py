"""Traces a function of this process as `check --trace-ops` does, and a loop with many switches."""

import copy
import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_regress  # noqa: F401  It loads the core.
from amp_regress._core import comparing, diagnosis
from amp_regress._script.inside.op_tracer import ScriptOpTracer
from amp_regress._script.inside.run import ScriptRun, gpu_of


def trace_of(function, gpu="a100", **switches):
    parts = []
    with ScriptRun(gpu_of(gpu), diagnosis.WatchOptions([], True), None) as run:
        run.last_listeners.append(tracer := ScriptOpTracer(run, parts.append))
        run.observe()
        function(**switches)
        run.finish(False)
        tracer.close()
    return b"".join(parts)


def diff_of(a, b, is_golden=False):
    a, b = (comparing.StoredRun(each, "run.trace") for each in (a, b))
    diff = comparing.compare_runs("a", a, "b", b, is_golden)
    print(diff.text().decode())
    answer = SimpleNamespace(**json.loads(diff.json()))
    answer.first = answer.first_difference and SimpleNamespace(**answer.first_difference)
    return answer


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 1.002


class Block(nn.Module):
    def __init__(self, switches):
        super().__init__()
        self.switches = switches
        self.norm = nn.LayerNorm(32, switches.epsilon)
        self.qkv, self.up = nn.Linear(32, 96), nn.Linear(32, 64)
        self.act = nn.ReLU() if switches.act == "relu" else nn.GELU(switches.act)
        self.drop, self.down = nn.Dropout(switches.dropout), nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if self.switches.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(12, 12, dtype=torch.bool, device=x.device).triu(self.switches.sees)
            mixed = (q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + mixed.transpose(1, 2).flatten(2)
        hidden = self.act(self.up(x))
        if self.switches.wrong_gradient:
            hidden = WrongGradient.apply(hidden)
        return x + self.down(self.drop(hidden))


class Net(nn.Module):
    def __init__(self, switches):
        super().__init__()
        self.reentrant = switches.reentrant
        self.embed, self.block = nn.Embedding(50, 32), Block(switches)
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.reentrant is None:
            return self.head(self.block(x))
        return self.head(checkpoint(self.block, x, use_reentrant=self.reentrant))


DEFAULTS = {
    "seed": 0,
    "steps": 3,
    "dtype": torch.bfloat16,
    "weights": torch.float32,
    "act": "none",
    "epsilon": 1e-5,
    "dropout": 0.0,
    "fused": False,
    "sees": 1,
    "wrong_gradient": False,
    "reentrant": None,
    "wrapped": False,
    "parts": 1,
    "loss_factor": 1.0,
    "divided_by": 1.0,
    "smoothing": 0.0,
    "clip": None,
    "rate": 3e-3,
    "optimizer": torch.optim.AdamW,
    "first_scale": 256,
    "zeroes": True,
    "data_seed": lambda step: step,
    "label_shift": 1,
    "after_step": lambda model, step: None,
    "saved": None,
    "resumes_without": None,
}


def train(**changes):
    """A dict given as `saved` gets the state of step 2, or with `resumes_without` gives it."""
    assert changes.keys() <= DEFAULTS.keys()
    switches = SimpleNamespace(**DEFAULTS | changes)
    torch.manual_seed(switches.seed)
    model = Net(switches).cuda().to(switches.weights)
    model = nn.Sequential(model) if switches.wrapped else model
    optimizer = switches.optimizer(model.parameters(), switches.rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    scaler = torch.amp.GradScaler(
        init_scale=switches.first_scale, growth_interval=3, enabled=switches.dtype is torch.float16
    )
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    first = position = 0
    if (forgotten := switches.resumes_without) is not None:
        first, position = 2, 0 if "data" in forgotten else 2
        for name in parts.keys() - forgotten:
            parts[name].load_state_dict(copy.deepcopy(switches.saved[name]))
        if "generators" not in forgotten:
            torch.cuda.set_rng_state(switches.saved["generators"])
    for step in range(first, switches.steps):
        if step == 2 and switches.saved is not None and forgotten is None:
            switches.saved.update({k: copy.deepcopy(x.state_dict()) for k, x in parts.items()})
            switches.saved["generators"] = torch.cuda.get_rng_state()
        generator = torch.Generator().manual_seed(switches.data_seed(position + step - first))
        tokens = torch.randint(50, (4, 12), generator=generator).cuda()
        _take_step(switches, model, optimizer, scaler, tokens)
        schedule.step()
        switches.after_step(model, step)


def _take_step(switches, model, optimizer, scaler, tokens):
    labels = (tokens + switches.label_shift) % 50
    if switches.zeroes:
        optimizer.zero_grad()
    for x, y in zip(tokens.chunk(switches.parts), labels.chunk(switches.parts), strict=True):
        with torch.autocast("cuda", switches.dtype, enabled=switches.dtype is not None):
            logits = model(x).flatten(0, 1)
            loss = F.cross_entropy(logits, y.flatten(), label_smoothing=switches.smoothing)
        scaler.scale(loss * (switches.loss_factor / switches.parts)).backward()
    scaler.unscale_(optimizer)
    for parameter in model.parameters() if switches.divided_by != 1 else ():
        parameter.grad /= switches.divided_by
    if switches.clip:
        nn.utils.clip_grad_norm_(model.parameters(), switches.clip)
    scaler.step(optimizer)
    scaler.update()
