"""Tiny models under the real trainers of Transformers and Lightning. Build them in `emulate`."""

import importlib
from types import SimpleNamespace

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

RARE_TOKEN = 15


def llama(overflows=False):
    """With `overflows`, one MLP channel passes 65,504 at the rare token, and only there."""
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    model = transformers.LlamaForCausalLM(config)
    if overflows:
        embedding, mlp = model.model.embed_tokens.weight.data, model.model.layers[0].mlp
        embedding.normal_()[:, 0] = 0
        embedding[RARE_TOKEN, 0] = 50
        mlp.gate_proj.weight.data[0, 0] = mlp.up_proj.weight.data[0, 0] = 100
        mlp.down_proj.weight.data[:, 0] *= 1e-4
    return model


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, config)


def texts(count=14, rare_at=None):
    """Of unequal length, so that a step's micro-batches weigh differently."""
    tokens = torch.randint(RARE_TOKEN, (count, 8))
    labels = tokens.masked_fill(torch.arange(8) > torch.randint(2, 8, (count, 1)), -100)
    if rare_at is not None:
        tokens[rare_at, 1] = RARE_TOKEN
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def hf_trainer(folder, model, data, kind=transformers.Trainer, callbacks=None, **arguments):
    defaults = {"per_device_train_batch_size": 2, "max_steps": 6, "learning_rate": 1e-3}
    arguments = transformers.TrainingArguments(
        folder / "output", disable_tqdm=True, **(defaults | arguments)
    )
    return kind(model, arguments, train_dataset=data, callbacks=callbacks)


def samples(count=28, huge_at=None, **options):
    x = torch.randn(count, 8)
    if huge_at is not None:
        x[huge_at] *= 1000
    return DataLoader(TensorDataset(x, torch.randint(4, (count,))), 4, **options)


def lightning_parts(package="lightning.pytorch"):
    lightning = importlib.import_module(package)

    class Squaring(lightning.LightningModule):
        """In fp16, it overflows on a huge sample."""

        def __init__(self):
            super().__init__()
            self.stem, self.drop, self.head = nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 4)
            self.epochs = 0

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]

        def training_step(self, batch, batch_idx):
            x = self.drop(self.stem(batch[0]))
            features = (x * x).log1p().to(x.dtype)
            loss = functional.cross_entropy(self.head(features), batch[1])
            self.log("loss", loss, on_epoch=True)
            return loss * (1 + batch_idx / 10 + self.epochs + self.global_step / 100)

        def on_train_epoch_end(self):
            self.epochs += 1

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = nn.Linear(2, 8), nn.Linear(8, 1)
            self.automatic_optimization = False

        def training_step(self, batch):
            fake = self.generator(torch.randn(4, 2, device=self.device))
            losses = (
                lambda: functional.softplus(self.critic(fake.detach()) - self.critic(batch[0])),
                lambda: functional.softplus(-self.critic(fake)),
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss().mean())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters()) for each in (self.critic, self.generator)]

    def trainer(folder, **options):
        defaults = {"precision": "16-mixed", "max_epochs": 2, "default_root_dir": folder}
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(devices=1, **(defaults | quiet | options))

    return SimpleNamespace(lightning=lightning, Squaring=Squaring, Gan=Gan, trainer=trainer)
