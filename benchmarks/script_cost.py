"""Measures what `amp_regress check` adds to a loop under `emulate` and `watch`.

The two take turns in one process, and CPU time counts, so other load on the machine cancels out.
"""

import os
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import amp_regress
from amp_regress._core import diagnosis
from amp_regress._script.inside.run import ScriptRun

MOST_ADDED = 0.05
ROUNDS = 5
# A step of the trace is a tuple of five numbers.
MOST_BYTES_PER_STEP = 300

TRAINING = """
import contextlib, os, sys, time, torch
from torch import nn
kind, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
if kind == "transformer":
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(128, 8))
    x = torch.randn(8, 64, 128)
else:
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), torch.randn(16, 8)
optimizer, scaler = torch.optim.AdamW(model.cuda().parameters()), torch.amp.GradScaler(init_scale=8)
times, pages, x = [], [], x.cuda()
with globals().get("watch", contextlib.nullcontext)(model):
    for step in range(steps):
        began = time.process_time()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = (model(x) - x[..., :8]).pow(2).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        times = [*times[-500:], time.process_time() - began]
        if step in (steps // 10, steps - 1):
            _, resident, of_files = map(int, open("/proc/self/statm").read().split()[:3])
            pages.append(resident - of_files)
"""


def as_script(file: Path, kind: str, steps: int) -> dict[str, list[float]]:
    options = diagnosis.WatchOptions(names_models=True)
    with ScriptRun(amp_regress.emulate("a100").gpu, options, None) as run:
        run.observe()
        sys.argv = [str(file), kind, str(steps)]
        return runpy.run_path(str(file))


def watched(file: Path, kind: str, steps: int) -> dict[str, list[float]]:
    sys.argv = [str(file), kind, str(steps)]
    with amp_regress.emulate("a100"):
        return runpy.run_path(str(file), {"watch": amp_regress.watch})


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "train.py")
        file.write_text(TRAINING)
        added = {}
        for kind, steps in (("transformer", 12), ("tiny", 300)):
            pairs = [
                [statistics.median(run(file, kind, steps)["times"]) for run in (watched, as_script)]
                for _ in range(ROUNDS)
            ]
            added[kind] = statistics.median(script / plain - 1 for plain, script in pairs)
            print(f"{kind}: {1000 * pairs[-1][0]:.1f} ms watched, {added[kind]:+.1%} as a script")
        early, late = as_script(file, "tiny", 10_000)["pages"]
    growth = (late - early) * os.sysconf("SC_PAGE_SIZE") / 9_000
    print(f"memory: {growth:.0f} bytes a step over 10,000 steps")
    return int(added["transformer"] > MOST_ADDED or growth > MOST_BYTES_PER_STEP)


if __name__ == "__main__":
    sys.exit(main())
