"""Shows how far sound models' gradients lie from fp32's, which sets `amp.check`'s default bounds.

Run it with `pytest -s benchmarks/gradient_errors.py`. It downloads the pretrained models.
"""

from collections.abc import Callable
from typing import Any

import pytest
import timm
import torch
import transformers
from five_failures import with_scaler
from torch import Tensor, nn

import amp_regress

Task = tuple[nn.Module, Callable[[], Tensor]]
_transformers: Any = transformers


def vision(name: str, pretrained: bool) -> Task:
    model = timm.create_model(name, pretrained=pretrained, num_classes=10)
    images = nn.functional.interpolate(torch.randn(8, 3, 8, 8), 64, mode="bicubic")
    labels = torch.randint(10, (8,))
    return model, lambda: nn.functional.cross_entropy(model(images), labels)


def language(model: nn.Module) -> Task:
    tokens = torch.randint(1000, (2, 16))
    return model.train(), lambda: model(tokens, labels=tokens).loss


def small_gpt() -> nn.Module:
    sizes = {
        "n_layer": 4,
        "n_embd": 256,
        "n_head": 4,
        "vocab_size": 1000,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model: nn.Module = _transformers.GPT2LMHeadModel(_transformers.GPT2Config(**sizes))
    return model


TASKS: dict[str, Callable[[], Task]] = {
    "gpt_fresh": lambda: language(small_gpt()),
    "distilgpt2": lambda: language(
        _transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ),
    "resnet18_fresh": lambda: vision("resnet18", False),
    "resnet18": lambda: vision("resnet18.a1_in1k", True),
    "resnet50_fresh": lambda: vision("resnet50", False),
    "mobilenet_v3_fresh": lambda: vision("mobilenetv3_small_100", False),
    "convnext_fresh": lambda: vision("convnext_atto", False),
    "efficientnet_b0_fresh": lambda: vision("efficientnet_b0", False),
}


@pytest.mark.amp(gpus=["a100"], precisions=["fp16", "bf16"])
@pytest.mark.parametrize("name", TASKS)
def test_sound_model(amp: amp_regress.Gate, name: str) -> None:
    model, forward = TASKS[name]()

    def loss_of() -> Tensor:
        with torch.autocast("cuda"):
            return forward()

    _, step = with_scaler(model, loss_of, init_scale=256)
    errors = amp.check(model, step, steps=1).gradient_errors
    used = max(each.error / each.bound for each in errors)
    print(f"\n{name} {amp.precision}: up to {errors[0].error:.1%}; at most {used:.0%} of a bound")
