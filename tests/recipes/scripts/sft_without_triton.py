"""TRL computes its loss with PyTorch's ops where it finds no Triton. It has no option for that."""

import sys

sys.modules["triton"] = None

import datasets  # noqa: E402
import peft  # noqa: E402
import trl  # noqa: E402

trainer = trl.SFTTrainer(
    "model",
    trl.SFTConfig("output", per_device_train_batch_size=4, num_train_epochs=1),
    train_dataset=datasets.load_dataset("data", split="train"),
    peft_config=peft.LoraConfig(r=4),
)
trainer.train()
trainer.save_model()
