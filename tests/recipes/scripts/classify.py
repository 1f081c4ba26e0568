"""Trains a timm model on ./pictures, with timm's prefetching loader, scaler and checkpoints."""

import timm
import timm.data
import timm.optim
import timm.utils
import torch

timm.utils.random_seed(0)
model = timm.create_model("test_resnet", num_classes=2).cuda()
model.to(memory_format=torch.channels_last)
average = timm.utils.ModelEmaV3(model, decay=0.99)
optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3)
scaler = timm.utils.NativeScaler()
saver = timm.utils.CheckpointSaver(model, optimizer, amp_scaler=scaler, checkpoint_dir="output")
pictures = timm.data.create_dataset("", "pictures")
loader = timm.data.create_loader(pictures, (3, 32, 32), 8, is_training=True, num_workers=1)

for epoch in range(4):
    for images, labels in loader:
        with torch.autocast("cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters())
        average.update(model)
    saver.save_checkpoint(epoch, metric=-loss.item())
