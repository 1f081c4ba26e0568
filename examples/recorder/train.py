"""An ordinary training loop with checkpoints. The Recorder takes the three marked lines."""

import argparse
from pathlib import Path

import torch
from delivery import build, draw_batch, gpu, make_step

import amp_regress


def train(folder: Path, steps: int, seed: int) -> None:
    torch.manual_seed(seed)
    model, optimizer, scaler = build()
    file, start = folder / "checkpoint.pt", 0
    if file.exists():
        checkpoint = torch.load(file)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        scaler.load_state_dict(checkpoint["scaler"])
        torch.set_rng_state(checkpoint["random"])
        start = checkpoint["step"]
        print(f"resumed at step {start}")

    recorder = amp_regress.Recorder(  # 1
        folder / "recordings", model, optimizer, scaler, first_step=start, stop=True
    )
    step = make_step(model, optimizer, scaler, on_loss=recorder.loss)  # 2
    for number in range(start, steps):
        batch = draw_batch()
        recorder.batch(batch)  # 3
        loss = step(batch)
        if number % 50 == 0:
            print(f"step {number}: loss {loss.item():.2f}")

    folder.mkdir(parents=True, exist_ok=True)
    states = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scaler": scaler.state_dict(),
    }
    torch.save(states | {"random": torch.get_rng_state(), "step": steps}, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        with gpu():
            train(options.folder, options.steps, options.seed)
    except amp_regress.TrainingStopped as stopped:
        raise SystemExit(f"stopped by {stopped}") from None
