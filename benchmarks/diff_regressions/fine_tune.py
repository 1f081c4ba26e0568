"""Fine-tunes a tiny model with `Trainer`, the same under each release of Transformers."""

import argparse
import zlib

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--micro-batches", type=int, default=1)
options = parser.parse_args()

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "use_cache": False}
no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
config = transformers.AutoConfig.for_model(options.kind, **sizes, **no_dropout)
auto = "AutoModelForMaskedLM" if options.kind == "bert" else "AutoModelForCausalLM"
model = getattr(transformers, auto).from_config(config)
# These stand in for a checkpoint, since each release initialises in its own order.
for name, weight in model.named_parameters():
    if weight.dim() > 1:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator))

words = torch.randint(4, 64, (24, 16), generator=torch.Generator().manual_seed(0))
rows = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(16) > 2 + number % 13, -100)}
    for number, row in enumerate(words)
]


class InOrder(transformers.Trainer):  # type: ignore[misc]
    def _get_train_sampler(self) -> object:
        return torch.utils.data.SequentialSampler(rows)


arguments = transformers.TrainingArguments(
    "unused",
    per_device_train_batch_size=8 // options.micro_batches,
    gradient_accumulation_steps=options.micro_batches,
    num_train_epochs=1,
    bf16=True,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
InOrder(model, arguments, train_dataset=rows).train()
