"""Counts the alarms that `watch` raises on sound training and inference, and shows their errors.

    PYTHONPATH=. python benchmarks/gate_errors/sound_runs.py [--seed 0] [--only WORD...]

Each run is on an emulated A100. It downloads twelve pretrained models, and exits with 1 if more
than one run in 200 raises an alarm.
"""

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tasks import AT_FULL_DEPTH, TASKS, Task
from training import STYLES, Training

import amp_regress

MOST_SHARE_OF_ALARMS = 1 / 200


class Run(NamedTuple):
    name: str
    task: Callable[[], Task]
    dtype: torch.dtype
    style: dict[str, Any] | None
    """None for inference."""
    steps: int


def runs() -> Iterator[Run]:
    for name, dtype, style in itertools.product(
        TASKS, (torch.bfloat16, torch.float16), [*STYLES, None]
    ):
        yield Run(name, TASKS[name], dtype, style, 6)
    for name, style in itertools.product(AT_FULL_DEPTH, ({"rate": 2e-4, "clips": True}, None)):
        yield Run(f"pretrained {name}", AT_FULL_DEPTH[name], torch.bfloat16, style, 2)


def watched(run: Run) -> amp_regress.Watch:
    with amp_regress.emulate("a100"):
        task = run.task()
        training = Training(task, run.dtype, **run.style or {})
        task.model.train(run.style is not None)
        batches = [task.new_batch() for _ in range(run.steps)]
        with amp_regress.watch(task.model) as watch:
            for batch in batches:
                if run.style is None:
                    with torch.no_grad(), torch.autocast("cuda", run.dtype):
                        task.loss(batch)
                else:
                    training.step(batch)
    return watch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="words, of which a run has one")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    alarms = []
    for number, run in enumerate(runs()):
        title = f"{run.name}, {run.dtype}, {'inference' if run.style is None else run.style}"
        if not any(word in title for word in options.only):
            continue
        torch.manual_seed(1000 * options.seed + number)
        watch = watched(run)
        alarms.append(bool(watch.first_fault or watch.findings))
        error = watch.gradient_error or watch.output_error or 0
        print(f"ALARM  {title}\n{watch}" if alarms[-1] else f"quiet  {title}  {error:.2%}")
    print(f"\n{sum(alarms)} alarms in {len(alarms)} sound runs")
    return int(not alarms or sum(alarms) > MOST_SHARE_OF_ALARMS * len(alarms))


if __name__ == "__main__":
    sys.exit(main())
