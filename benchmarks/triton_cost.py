"""TRL's SFT step on an emulated A100, with its Triton kernels and with its PyTorch fallback.

    python benchmarks/triton_cost.py [--model NAME] [--tokens 128] [--rounds 2]

It takes the two in turns under a watch, after a step of each, and compares the process's CPU time.
It exits with 1 if the kernels take over 1.5 times as long.
"""

import argparse
import sys
import tempfile
import time
from typing import Any

import torch

import amp_regress

MOST_RATIO = 1.5


def trainer_for(model: str, tokens: int, folder: str) -> Any:
    import datasets
    import trl

    rows = [{"input_ids": torch.randint(1000, (tokens,)).tolist()} for _ in range(2)]
    settings = trl.SFTConfig(folder, report_to="none")
    return trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_list(rows))


def timed_step(trainer: Any, batch: Any, uses_kernels: bool) -> tuple[float, float]:
    """Its seconds and its loss. The weights stay as they are, so that the losses compare."""
    sys.modules["trl.kernels.chunked_logprob"]._TRITON_AVAILABLE = uses_kernels  # type: ignore[attr-defined]
    start = time.process_time()
    with trainer.accelerator.autocast():
        loss = trainer.compute_loss(trainer.model, dict(batch))
    loss.backward()
    trainer.model.zero_grad()
    return time.process_time() - start, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=128, help="in each of two sequences")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    seconds = {True: 0.0, False: 0.0}
    with amp_regress.emulate("a100"), tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        trainer = trainer_for(options.model, options.tokens, folder)
        batch = next(iter(trainer.get_train_dataloader()))
        with amp_regress.watch(trainer.model.train()):
            for turn in range(options.rounds + 1):
                for uses_kernels in seconds:
                    taken, loss = timed_step(trainer, batch, uses_kernels)
                    seconds[uses_kernels] += taken if turn else 0
                    print(
                        f"{'kernels' if uses_kernels else 'fallback':8} {taken:5.1f} s  {loss=:.5f}"
                    )
    ratio = seconds[True] / seconds[False]
    print(f"with its kernels, forward and backward take {ratio:.2f} times as long")
    sys.exit(ratio > MOST_RATIO)


if __name__ == "__main__":
    main()
