"""How many planted changes `diff` places at the right module, and how many sound pairs it fails.

Both runs of every pair are trained in ways drawn at random, so a planted change lies under the
rounding of another precision, GPU, attention backend, compilation or number of micro-batches.
"""

import argparse
import json
import random
import sys
import warnings
from typing import Any

from networks import HELD_OUT, TUNED_ON, Family
from plants import PLANTS
from torch import nn
from ways import Task, Way, traced

import amp_regress  # noqa: F401  It loads the core.
from amp_regress._core import comparing

LEAST_SHARE_PLACED = 0.95
MOST_SHARE_OF_FALSE_ALARMS = 1 / 200
WAYS_FOR_EACH_TASK = 5


def draw_ways(chance: random.Random, task: Task, count: int) -> list[Way]:
    # A GPU draws other dropout masks in each dtype, and that is a real difference.
    has_dropout = not task.family.can_split and not task.family.has_state
    precisions = ["bfloat16", "float16", "tf32", "float32"]
    precisions = [chance.choice(precisions)] if has_dropout else precisions
    ways: list[Way] = []
    while len(ways) < count:
        way = Way(
            gpu=chance.choice(["a100", "h100"]),
            precision=chance.choice(precisions),
            fused_attention=chance.random() < 0.5,
            micro_batches=chance.choice([1, 2, 4]) if task.family.can_split else 1,
            # A checkpointed batch norm updates its statistics twice.
            checkpoints=chance.random() < 0.3 and not task.family.has_state,
            optimizer=chance.choice(["foreach", "fused", "loop"]),
            loss_scale=chance.choice([64, 100, 256]),
            compiles=chance.random() < 0.15 and not has_dropout,
        )
        ways += [way] * (way not in ways)
    return ways


def is_undone(family: Family, kind: str, name: str, module: nn.Module) -> bool:
    """Batch norm undoes a factor or a constant, and softmax a constant on the keys."""
    if family.has_state and not isinstance(module, nn.Linear):
        return "times" in kind or "plus" in kind
    return "plus" in kind and name.endswith((".key", ".k_proj"))


def places_in(family: Family) -> dict[str, list[str]]:
    """By kind of change. A tied weight belongs to the first module that has it."""
    model = family.build(False)
    owners = dict(model.named_parameters())
    places: dict[str, list[str]] = {}
    for kind, (fits, _) in PLANTS.items():
        for name, module in model.named_modules():
            is_tied = hasattr(module, "weight") and f"{name}.weight" not in owners
            if fits(module) and not is_tied and not is_undone(family, kind, name, module):
                places.setdefault(kind, []).append(name)
    return places


def answer_for(a: comparing.StoredRun, b: comparing.StoredRun) -> Any:
    return json.loads(comparing.compare_runs("a", a, "b", b, False).json())


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tasks", type=int, default=20, help="each gives 10 sound pairs, and 5 others"
    )
    parser.add_argument("--first-seed", type=int, default=7000)
    parser.add_argument("--tuning", action="store_true", help="use the networks that were tuned on")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    families = list((TUNED_ON if options.tuning else HELD_OUT).items())
    sound, planted = [], []
    for seed in range(options.first_seed, options.first_seed + options.tasks):
        chance = random.Random(seed)
        name, family = families[seed % len(families)]
        task = Task(family, seed, uses_adam=chance.random() < 0.7, clips=chance.random() < 0.5)
        ways = draw_ways(chance, task, WAYS_FOR_EACH_TASK)
        runs = [traced(task, way) for way in ways]
        places = places_in(family)
        for i, way in enumerate(ways):
            for j in range(i):
                answer = answer_for(runs[j], runs[i])
                sound.append(answer["verdict"] != "different")
                if not sound[-1]:
                    print(f"false alarm: {name} {seed}\n  {ways[j]}\n  {way}")
                    print(
                        f"  {answer['headline']}: {answer['first_difference']['text']}", flush=True
                    )
            kind = chance.choice(list(places))
            module, make = chance.choice(places[kind]), PLANTS[kind][1]
            answer = answer_for(runs[i - 1], traced(task, way, make(module)))
            found = answer["first_difference"] or {}
            planted.append(answer["verdict"] == "different" and found["module"] == module)
            if not planted[-1]:
                print(f"missed: {name} {seed}, {kind} in {module}\n  {ways[i - 1]}\n  {way}")
                print(f"  {answer['headline']}: {found.get('text')} {found.get('op')}", flush=True)
    print(f"{sum(planted)} of {len(planted)} planted changes are different at the right module")
    print(f"{sound.count(False)} of {len(sound)} equivalent pairs are called different")
    has_few_alarms = sound.count(False) <= MOST_SHARE_OF_FALSE_ALARMS * len(sound)
    return not (has_few_alarms and sum(planted) >= LEAST_SHARE_PLACED * len(planted))


if __name__ == "__main__":
    sys.exit(main())
