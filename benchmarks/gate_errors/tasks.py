"""Small models of many kinds, each with a loss and random data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

_transformers: Any = transformers
_peft: Any = peft
_TEXT = (
    "The loss stayed finite, but the gradients did not. A scaler skips each step that overflows, "
    "and then it halves its scale. The card has no tensor cores, so it sums in another way."
)
Batch = tuple[Tensor, Tensor]


class UnusableTaskError(Exception):
    """The model is too large, or does not run in the first place."""


@dataclass
class Task:
    model: nn.Module
    loss: Callable[[Batch], Tensor]
    new_batch: Callable[[], Batch]


def _classifier(model: nn.Module, *shape: int) -> Task:
    def loss(batch: Batch) -> Tensor:
        output = model(batch[0].to(next(model.parameters()).dtype))
        return functional.cross_entropy(getattr(output, "logits", output).float(), batch[1])

    return Task(model, loss, lambda: (torch.randn(shape), torch.randint(4, shape[:1])))


def _language(model: nn.Module, classes: int = 0) -> Task:
    def new_batch() -> Batch:
        tokens = torch.randint(3, 64, (4, 12))
        return tokens, torch.randint(classes, (4,)) if classes else tokens

    return Task(model.train(), lambda batch: model(batch[0], labels=batch[1]).loss, new_batch)


def mlp() -> Task:
    layers = nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU()
    return _classifier(nn.Sequential(*layers, nn.Linear(64, 4)), 32, 16)


def deep_batch_norm() -> Task:
    blocks = [m for _ in range(8) for m in (nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32))]
    return _classifier(nn.Sequential(nn.Linear(16, 32), *blocks, nn.Linear(32, 4)), 32, 16)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(8, 16), nn.Linear(16, 4)
        self.cell = nn.GRUCell(16, 16)

    def forward(self, x: Tensor) -> Any:
        state = None
        for part in self.stem(x).unbind(1):
            state = self.cell(part, state)
        return self.head(state)


class _ZeroGated(nn.Module):
    """Its gates and its last layer start at zero, as DiT's do."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.inner, self.outer = nn.Linear(16, 32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.gate, self.head = nn.Linear(16, 32), nn.Linear(32, 4)
        for parameter in (*self.gate.parameters(), *self.head.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Any:
        hidden = self.stem(x)
        branch = self.outer(functional.silu(self.inner(functional.layer_norm(hidden, (32,)))))
        return self.head(hidden + self.gate(x) * branch)


def vae() -> Task:
    encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 16))

    def loss(batch: Batch) -> Any:
        mean, log_variance = encoder(batch[0]).chunk(2, 1)
        sample = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.float().square() + log_variance.float().exp() - log_variance).mean()
        return functional.mse_loss(decoder(sample).float(), batch[0]) + 0.1 * divergence

    return Task(
        nn.ModuleList([encoder, decoder]), loss, lambda: (torch.randn(32, 16), torch.zeros(0))
    )


def _images(kind: str, **sizes: Any) -> Task:
    config = _transformers.AutoConfig.for_model(kind, num_labels=4, **sizes)
    model = _transformers.AutoModelForImageClassification.from_config(config)
    return _classifier(model.train(), 8, 3, 16, 16)


def _text(kind: str, task: str, **sizes: Any) -> Any:
    tokens = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = _transformers.AutoConfig.for_model(kind, **tokens, **sizes)
    return getattr(_transformers, f"AutoModelFor{task}").from_config(config)


_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES = _LAYERS | {"intermediate_size": 64}
_LLAMA = _SIZES | {"num_key_value_heads": 1}


def _with_lora(model: nn.Module, *targets: str, **options: Any) -> Any:
    return _peft.get_peft_model(model, _peft.LoraConfig(target_modules=list(targets), **options))


def _pretrained(name: str, task: str, *targets: str, **options: Any) -> Any:
    model = getattr(_transformers, f"AutoModelFor{task}").from_pretrained(name, **options)
    heads = ["classifier"] if "num_labels" in options else None
    return _with_lora(model, *targets, modules_to_save=heads)


def _sentences(name: str, task: str, *targets: str, **options: Any) -> Task:
    """A pretrained model has its large activations and logits only on real text."""
    model = _pretrained(name, task, *targets, **options).train()
    tokenizer = _transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(_TEXT)["input_ids"])

    def new_batch() -> Batch:
        chosen = tokens[torch.randint(len(tokens) - 8, (2, 1)) + torch.arange(8)]
        return chosen, torch.randint(4, (2,)) if "num_labels" in options else chosen

    return Task(model, lambda batch: model(batch[0], labels=batch[1]).loss, new_batch)


def _encoder(name: str, *targets: str) -> Task:
    return _sentences(name, "SequenceClassification", *targets, num_labels=4)


def _pictures(name: str, size: int, **options: Any) -> Task:
    """All weights are trained, on smooth random images."""
    model = _transformers.AutoModelForImageClassification.from_pretrained(
        name, num_labels=4, ignore_mismatched_sizes=True
    )

    def new_batch() -> Batch:
        images = functional.interpolate(torch.randn(4, 3, 8, 8), size, mode="bicubic")
        return images, torch.randint(4, (4,))

    return Task(model, lambda batch: model(batch[0], labels=batch[1], **options).loss, new_batch)


TASKS: dict[str, Callable[[], Task]] = {
    "mlp": mlp,
    "deep_batch_norm": deep_batch_norm,
    "gru": lambda: _classifier(_Recurrent(), 16, 6, 8),
    "zero_gated": lambda: _classifier(_ZeroGated(), 32, 16),
    "vae": vae,
    "resnet": lambda: _images(
        "resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type="basic"
    ),
    "regnet": lambda: _images(
        "regnet", embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], groups_width=8
    ),
    "convnext": lambda: _images("convnext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2),
    "vit": lambda: _images("vit", image_size=16, patch_size=8, **_SIZES),
    "gpt2": lambda: _language(_text("gpt2", "CausalLM", **_LAYERS)),
    "llama": lambda: _language(_text("llama", "CausalLM", **_LLAMA)),
    "mixtral": lambda: _language(
        _text("mixtral", "CausalLM", num_local_experts=4, experts_implementation="eager", **_LLAMA)
    ),
    "bert": lambda: _language(_text("bert", "SequenceClassification", num_labels=4, **_SIZES), 4),
    "t5": lambda: _language(
        _text(
            "t5",
            "Seq2SeqLM",
            d_model=32,
            d_kv=16,
            d_ff=64,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
        )
    ),
    "llama_lora": lambda: _language(
        _with_lora(_text("llama", "CausalLM", **_LLAMA), "q_proj", "v_proj")
    ),
}
PRETRAINED: dict[str, Callable[[], Task]] = {
    "minilm_lora": lambda: _sentences(
        "sentence-transformers/all-MiniLM-L6-v2",
        "SequenceClassification",
        "query",
        "value",
        num_labels=4,
    ),
    "distilgpt2_lora": lambda: _sentences("distilbert/distilgpt2", "CausalLM", "c_attn"),
    "flan_t5_lora": lambda: _sentences("google/flan-t5-small", "Seq2SeqLM", "q", "v"),
}
AT_FULL_DEPTH: dict[str, Callable[[], Task]] = PRETRAINED | {
    "gpt2_lora": lambda: _sentences("openai-community/gpt2", "CausalLM", "c_attn"),
    "smollm2_lora": lambda: _sentences(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "q_proj", "v_proj"
    ),
    "t5_lora": lambda: _sentences("google-t5/t5-small", "Seq2SeqLM", "q", "v"),
    "bert_lora": lambda: _encoder("google-bert/bert-base-uncased", "query", "value"),
    "roberta_lora": lambda: _encoder("FacebookAI/roberta-base", "query", "value"),
    "distilbert_lora": lambda: _encoder("distilbert/distilbert-base-uncased", "q_lin", "v_lin"),
    "resnet50": lambda: _pictures("microsoft/resnet-50", 64),
    "dinov2": lambda: _pictures("facebook/dinov2-small", 56),
    "vit": lambda: _pictures("google/vit-base-patch16-224", 48, interpolate_pos_encoding=True),
}
