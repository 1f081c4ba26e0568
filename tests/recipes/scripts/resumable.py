"""Trains six steps with a framework's own checkpoints, or resumes from the one after step 3.

usage: resumable.py (trainer | lightning | timm) (whole | resumed | weights_only)
"""

import sys

import torch

framework, way = sys.argv[1:]
torch.manual_seed(0)


def with_trainer():
    import transformers

    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 64}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, eos_token_id=0))
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(64, (48, 16))]
    if way == "weights_only":
        model = model.from_pretrained("output/checkpoint-3")
    arguments = transformers.TrainingArguments(
        "output", max_steps=6, save_steps=3, fp16=True, report_to=[], disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train("output/checkpoint-3" if way == "resumed" else None)


def with_lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
            self.net = torch.nn.Sequential(*layers)

        def training_step(self, batch):
            return 0.01 * self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    saver = lightning.pytorch.callbacks.ModelCheckpoint("output", "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=2, precision="16-mixed", callbacks=saver, logger=False, enable_progress_bar=False
    )
    model, loader = Regression(), torch.utils.data.DataLoader(torch.randn(24, 8), 8)
    trainer.fit(model, loader, ckpt_path="output/epoch=0.ckpt" if way == "resumed" else None)


def with_timm():
    import timm
    import timm.optim
    import timm.utils

    model = timm.create_model("test_resnet", num_classes=2).cuda()
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3)
    scaler = timm.utils.NativeScaler()
    saver = timm.utils.CheckpointSaver(model, optimizer, amp_scaler=scaler, checkpoint_dir=".")
    batches = list(zip(torch.randn(3, 8, 3, 32, 32), torch.randint(2, (3, 8)), strict=True))
    first = 0
    if way != "whole":
        others = (optimizer, scaler) if way == "resumed" else (None, None)
        timm.models.resume_checkpoint(model, "checkpoint-0.pth.tar", *others)
        first = 1
    for epoch in range(first, 2):
        for images, labels in batches:
            with torch.autocast("cuda"):
                loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
            optimizer.zero_grad()
            scaler(0.01 * loss, optimizer)
        saver.save_checkpoint(epoch, metric=epoch)


globals()[f"with_{framework}"]()
