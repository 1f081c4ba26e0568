"""Small networks, each with its data and its loss summed over the samples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

BATCH, LENGTH, WORDS, CLASSES = 8, 16, 64, 10
Build = Callable[[bool], nn.Module]
"""Its argument asks for fused attention."""


@dataclasses.dataclass(frozen=True)
class Family:
    build: Build
    batch: Callable[[torch.Generator], tuple[torch.Tensor, torch.Tensor]]
    blocks: str
    """The class of the modules that may be checkpointed."""
    can_split: bool = True
    """Micro-batches give the same result: it has no dropout and no batch norm."""
    has_state: bool = False


class Attention(nn.Module):
    def __init__(self, width: int, is_fused: bool) -> None:
        super().__init__()
        self.is_fused = is_fused
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
            scores = (q @ k.mT * q.size(-1) ** -0.5).masked_fill(future, -torch.inf)
            mixed = scores.softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 4)
        self.experts = nn.Linear(width, 4 * width)

    def forward(self, x: torch.Tensor) -> Any:
        weights, picks = self.router(x).softmax(-1).topk(2)
        every = self.experts(x).unflatten(-1, (4, -1)).tanh()
        picked = every.gather(-2, picks[..., None].expand(*picks.shape, x.size(-1)))
        return (picked * weights[..., None]).sum(-2)


class Block(nn.Module):
    def __init__(self, width: int, is_fused: bool, mixer: nn.Module) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, is_fused)
        self.second_norm, self.mixer = nn.RMSNorm(width, 1e-6), mixer

    def forward(self, x: torch.Tensor) -> Any:
        x = x + self.attention(self.norm(x))
        return x + self.mixer(self.second_norm(x))


class Residual(nn.Module):
    def __init__(self, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.conv, self.norm, self.act = (
            nn.Conv2d(8, 8, 3, padding=1, bias=False),
            norm(),
            nn.ReLU(),
        )

    def forward(self, x: torch.Tensor) -> Any:
        return self.act(x + self.norm(self.conv(x)))


def transformer(mixer: Callable[[], nn.Module]) -> Build:
    def build(is_fused: bool) -> Any:
        blocks = (Block(32, is_fused, mixer()) for _ in range(2))
        return nn.Sequential(nn.Embedding(WORDS, 32), *blocks, nn.Linear(32, WORDS))

    return build


def feed_forward(*middle: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), *middle, nn.Linear(64, 32))


def convolutional(norm: Callable[[], nn.Module]) -> Build:
    def build(_: bool) -> nn.Module:
        stem = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, CLASSES)
        return nn.Sequential(*stem, Residual(norm), Residual(norm), *head)

    return build


def from_transformers(kind: str, **sizes: Any) -> Build:
    def build(is_fused: bool) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, use_cache=False, **sizes)
        auto = "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForCausalLM"
        attention = "sdpa" if is_fused else "eager"
        return (
            getattr(transformers, auto).from_config(config, attn_implementation=attention).train()
        )

    return build


def from_timm(name: str, **sizes: Any) -> Build:
    def build(is_fused: bool) -> Any:
        import timm

        timm.layers.set_fused_attn(is_fused)
        return timm.create_model(name, num_classes=CLASSES, **sizes)

    return build


def tokens(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    words = torch.randint(WORDS, (BATCH, LENGTH), generator=generator)
    return words, (words + 1) % WORDS


def images(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = torch.randn(BATCH, 3, 16, 16, generator=generator)
    return pixels, torch.randint(CLASSES, (BATCH,), generator=generator)


SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
NO_TOKENS = {"bos_token_id": None, "eos_token_id": None}

# The thresholds were chosen with these in view.
TUNED_ON = {
    "gelu": Family(transformer(lambda: feed_forward(nn.GELU())), tokens, "Block"),
    "relu_dropout": Family(
        transformer(lambda: feed_forward(nn.ReLU(), nn.Dropout(0.1))), tokens, "Block", False
    ),
    "experts": Family(transformer(lambda: Experts(32)), tokens, "Block"),
    "batch_norm": Family(convolutional(lambda: nn.BatchNorm2d(8)), images, "Residual", False, True),
    "group_norm": Family(convolutional(lambda: nn.GroupNorm(2, 8)), images, "Residual"),
    "llama": Family(from_transformers("llama", **SMALL, **HEADS), tokens, "LlamaMLP"),
}
# No threshold was chosen on these. The search for a place was improved after other seeds of them.
HELD_OUT = {
    "bert": Family(
        from_transformers("bert", **SMALL, num_attention_heads=4, attention_probs_dropout_prob=0.0),
        tokens,
        "BertIntermediate",
        False,
    ),
    "gpt2": Family(
        from_transformers(
            "gpt2",
            n_embd=32,
            n_layer=2,
            n_head=4,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            **NO_TOKENS,
        ),
        tokens,
        "GPT2MLP",
    ),
    "opt": Family(
        from_transformers(
            "opt",
            hidden_size=32,
            ffn_dim=64,
            word_embed_proj_dim=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            dropout=0.0,
        ),
        tokens,
        "LayerNorm",
    ),
    "qwen3": Family(from_transformers("qwen3", **SMALL, **HEADS, head_dim=8), tokens, "Qwen3MLP"),
    "vit": Family(
        from_timm("vit_tiny_patch16_224", img_size=16, patch_size=4, embed_dim=48, depth=2),
        images,
        "Block",
    ),
    "resnet": Family(
        from_timm(
            "resnet10t",
            channels=(8, 8, 16, 16),
            stem_width=8,
            output_stride=8,
            zero_init_last=False,
        ),
        images,
        "BasicBlock",
        False,
        True,
    ),
}
