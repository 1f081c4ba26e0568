"""Trains ./model with Trainer and DeepSpeed. It takes a configuration and a number of steps."""

import json
import sys
from pathlib import Path

import torch
import transformers

config = json.loads(Path(sys.argv[1]).read_text())
arguments = transformers.TrainingArguments(
    "output",
    max_steps=int(sys.argv[2]),
    per_device_train_batch_size=4,
    bf16="bf16" in config,
    fp16="fp16" in config,
    deepspeed=config,
    report_to="none",
    save_strategy="no",
)
model = transformers.AutoModelForCausalLM.from_pretrained("model")
texts = torch.randint(2, 30, (64, 8), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": text, "labels": text} for text in texts]
transformers.Trainer(model, arguments, train_dataset=rows).train()
