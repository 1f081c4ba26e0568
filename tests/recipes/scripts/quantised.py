"""Trains ./model with one of bitsandbytes' optimisers: by QLoRA, or all its weights in bf16."""

import sys

import peft
import torch
import transformers

is_qlora, optimizer, rate = sys.argv[1] == "qlora", sys.argv[2], float(sys.argv[3])
four_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16,
)
model = transformers.AutoModelForCausalLM.from_pretrained(
    "model", dtype=torch.bfloat16, **({"quantization_config": four_bits} if is_qlora else {})
)
if is_qlora:
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), adapters)
arguments = transformers.TrainingArguments(
    "output", max_steps=3, bf16=True, optim=optimizer, learning_rate=rate, report_to="none"
)
texts = torch.randint(2, 30, (32, 8), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": text, "labels": text} for text in texts]
transformers.Trainer(model, arguments, train_dataset=rows).train()
