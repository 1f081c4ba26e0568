"""Small loops in fp8: through torchao, and written by hand with each way of scaling."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def current(x, dtype):
    return torch.finfo(dtype).max / x.abs().max().clamp(min=1e-12)


class Delayed:
    """The scale that fitted the call before, or with `keeps_first` the first."""

    def __init__(self, keeps_first=False):
        self.keeps_first, self.scale = keeps_first, None

    def __call__(self, x, dtype):
        fitting = current(x, dtype)
        scale = fitting if self.scale is None else self.scale
        self.scale = scale if self.keeps_first else fitting
        return scale


def cast(x, dtype, scaling=current, saturates=True):
    x = x.float().contiguous()
    scale, limit = scaling(x, dtype), torch.finfo(dtype).max
    scaled = (x * scale).clamp(-limit, limit) if saturates else x * scale
    return scaled.to(dtype), 1 / scale


def product(a, b, fast=False):
    (x, scale_x), (y, scale_y) = a, b
    return torch._scaled_mm(
        x, y.t(), scale_x, scale_y, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return product(cast(x, E4M3, layer.input_scaling), cast(weight, E4M3), layer.fast)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        by_features = cast(gradient.t(), E5M2, layer.gradient_scaling, layer.saturates)
        of_input = product(cast(gradient, E5M2), cast(weight.t(), E4M3))
        return of_input, product(by_features, cast(x.t(), E4M3), layer.fast), None


class Fp8Linear(nn.Module):
    def __init__(self, inputs, outputs, **options):
        super().__init__()
        self.weight = nn.Linear(inputs, outputs).weight
        self.input_scaling = options.get("input_scaling", current)
        self.gradient_scaling = options.get("gradient_scaling", current)
        self.fast, self.saturates = options.get("fast", False), options.get("saturates", True)

    def forward(self, x):
        return Product.apply(x, self.weight, self)


def mlp(first=None, layer=Fp8Linear):
    return nn.Sequential(first or layer(32, 32), nn.GELU(), layer(32, 16))


def with_torchao(model, recipe="tensorwise"):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe))


def labelled(steps=8, tokens=64, change=lambda x, step: x):
    teacher = torch.randn(32, 16)
    inputs = torch.randn(steps, tokens, 32)
    return [(change(x.clone(), step), (x @ teacher).argmax(1)) for step, x in enumerate(inputs)]


def training(model, learning_rate=1e-2):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)

    def step(batch):
        inputs, labels = batch
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(inputs.cuda()), labels.cuda())
        loss.backward()
        optimizer.step()
        return loss

    return SimpleNamespace(model=model, step=step)
