"""Trains a diffusers UNet on ./pictures with Accelerate, then samples from it."""

import accelerate
import diffusers
import torch
from diffusers.training_utils import EMAModel
from torchvision import datasets, transforms

accelerate.utils.set_seed(0)
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
unet = diffusers.UNet2DModel(
    sample_size=16,
    block_out_channels=(32, 32),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
schedule = diffusers.DDPMScheduler()
pictures = datasets.ImageFolder("pictures", transforms.ToTensor())
unet, optimizer, loader = accelerator.prepare(
    unet, torch.optim.AdamW(unet.parameters(), 1e-4), torch.utils.data.DataLoader(pictures, 2)
)
average = EMAModel(unet.parameters())

for clean, _ in loader:
    with accelerator.accumulate(unet):
        noise = torch.randn_like(clean)
        times = torch.randint(len(schedule), (len(clean),), device=clean.device)
        guess = unet(schedule.add_noise(2 * clean - 1, noise, times), times).sample
        accelerator.backward(torch.nn.functional.mse_loss(guess, noise))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        average.step(unet.parameters())

average.copy_to(unet.parameters())
pipeline = diffusers.DDPMPipeline(accelerator.unwrap_model(unet), schedule)
pipeline(num_inference_steps=2).images[0].save("sample.png")
pipeline.save_pretrained("output")
