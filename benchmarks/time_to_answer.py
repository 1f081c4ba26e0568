"""How long `explain` takes on flan-t5-small in fp16: to the place, and to verified fixes.

With --against, it takes turns with the first release, commit d15483c, which has to be built:

    git worktree add ../first d15483c && ../first/ci/test
    python benchmarks/time_to_answer.py --against ../first
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from pretrained_models import language_model

import amp_regress

MOST_SHARE_OF_FIRST_RELEASE = 0.3


def side_by_side(checkout: Path, rounds: int, arguments: list[str]) -> bool:
    """Returns whether the target holds, by each side's quickest round on the clock."""
    theirs = {"PYTHONPATH": str(checkout / "python"), "AMP_REGRESS_BUILD": str(checkout / "build")}
    times: dict[str, list[tuple[float, ...]]] = {"this build": [], str(checkout): []}
    for name, variables in list(zip(times, ({}, theirs), strict=True)) * rounds:
        words, environment = [sys.executable, __file__, *arguments], os.environ | variables
        text = subprocess.check_output(words, env=environment, text=True)
        print(f"{name}:\n{text}", flush=True)
        (done,) = re.findall(r"([\d.]+) s \( *([\d.]+) of CPU\)  done", text)
        times[name].append(tuple(map(float, done)))
    (ours, our_cpu), (first, first_cpu) = map(min, times.values())
    print(f"{ours:.1f} s against {first:.1f} s: {ours / first:.0%}, and", end=" ")
    print(f"{our_cpu / first_cpu:.0%} of the CPU time")
    return ours <= MOST_SHARE_OF_FIRST_RELEASE * first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, help="in each run; explain's default is 20")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=2, help="of each side")
    options = parser.parse_args()
    if options.against:
        if not (options.against / "build/python").is_dir():
            parser.error(f"{options.against} has no build/python; run its ci/test first")
        same = [f"--batch-size={options.batch_size}"]
        same += [f"--steps={options.steps}"] * bool(options.steps)
        sys.exit(not side_by_side(options.against.resolve(), options.rounds, same))
    task = language_model("google/flan-t5-small", options.batch_size)
    torch.manual_seed(0)  # Dropout decides which layer overflows first.
    with amp_regress.emulate("a100"):
        model = task.model.cuda().train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        scaler = torch.GradScaler(init_scale=1024)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = task.loss(model)
            torch.autograd.backward(scaler.scale(loss))
            scaler.step(optimizer)
            scaler.update()
            return loss

        start, cpu_start = time.perf_counter(), time.process_time()

        def note(event: str) -> None:
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            print(f"{seconds:5.1f} s ({cpu:5.1f} of CPU)  {event}", flush=True)

        answer = amp_regress.explain(model, step, steps=options.steps, progress=note)
        note(f"done, on {torch.get_num_threads()} threads and an emulated a100")
    print(answer)


if __name__ == "__main__":
    main()
