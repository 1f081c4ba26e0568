"""One of two ranks: python recorder_rank.py RANK FOLDER. It prints what each case came to."""

import datetime
import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from recorded_loop import OUTLIER, Loop, batch_of
from torch.nn.parallel import DistributedDataParallel

from amp_regress import Recorder, TrainingStopped

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])


def run(name, scaled=True, ranks=(0, 1), wrapped=True, joined=False, sanitised=False, **options):
    """Rank 1 meets an outlier in the first micro-batch of step 3, of 6."""
    loop = Loop(scaled=scaled, wrap=DistributedDataParallel)
    if sanitised:  # As ECT does. Rank 0 then sees nothing wrong.
        loop.optimizer.register_step_pre_hook(
            lambda *_: [p.grad.nan_to_num_() for p in loop.model.parameters()] and None
        )
    if RANK in ranks:
        model = loop.model if wrapped else loop.module
        loop.recorder = Recorder(FOLDER / name, model, loop.optimizer, loop.scaler, **options)
    ending = "finished"
    with warnings.catch_warnings(record=True) as heard, loop.model.join(enable=joined):
        warnings.simplefilter("always")
        try:
            for step in range(6 - (joined and RANK == 0)):
                size = OUTLIER if (RANK, step) == (1, 3) else 1.0
                with loop.model.no_sync() if not joined else torch.enable_grad():
                    loop.step(batch_of(100 * RANK + 2 * step, size))
                loop.step(batch_of(100 * RANK + 2 * step + 1))
        except TrainingStopped as stopped:
            ending = str(stopped)
            assert len(list((FOLDER / name).glob("step_*"))) == 2
    return {
        "ending": ending,
        "warnings": [str(warning.message) for warning in heard],
        "weights": torch.cat([p.flatten() for p in loop.model.parameters()]).tolist(),
    }


dist.init_process_group(
    "gloo",
    init_method=(FOLDER / "store").as_uri(),
    rank=RANK,
    world_size=2,
    timeout=datetime.timedelta(seconds=120),
)
results = {
    "plain": run("plain", ranks=()),
    "goes_on": run("goes_on"),
    "stops": run("stops", stop=True),
    "unscaled": run("unscaled", scaled=False, stop=RANK == 0),
    "sanitised": run("sanitised", scaled=False, sanitised=True, stop=True),
    "one_recorder": run("one_recorder", ranks=(1,), stop=True),
    "unwrapped": run("unwrapped", wrapped=False, stop=True),
    "joined": run("joined", joined=True, stop=True),
}
dist.barrier()
dist.destroy_process_group()
print(json.dumps(results))

# A loop that exits at a non-finite loss, as many do.
model = torch.nn.Linear(1, 1)
recorder = Recorder(FOLDER / f"exits_{RANK}", model, torch.optim.SGD(model.parameters()))
recorder.batch(1e30)
recorder.loss(model(torch.tensor([1e30])).square())
sys.exit(0)
