"""Turns a thread's run into a report that another process can read."""

import dataclasses
import math
import os
import resource
import sys
import time

import torch

from amp_regress._core import Gpu, checks, diagnosis, real_gpu
from amp_regress._observe.model import device_of
from amp_regress._observe.source_lines import owner_of
from amp_regress._observe.training_setup import NARROW_NAMES
from amp_regress._rerun.settings import remedies_for, settings_of
from amp_regress._script.inside.replay import ScriptReplay
from amp_regress._script.inside.run import ScriptRun
from amp_regress._script.inside.steps import ScriptSteps
from amp_regress._script.mailbox import Ending, Gap
from amp_regress._script.report import Process, Report, Result, Stage
from amp_regress._torch.tensors import without_modes

_SLOW_IMPORTS = (
    "accelerate",
    "datasets",
    "diffusers",
    "lightning",
    "peft",
    "pytorch_lightning",
    "timm",
    "torch",
    "torchvision",
    "transformers",
    "trl",
)
# These libraries read such variables as they load, so the script has to set them first.
_READ_ON_IMPORT = ("HF_", "TRANSFORMERS_", "TORCH_", "PYTORCH_")


def report_of(
    run: ScriptRun,
    replay: ScriptReplay | None,
    ending: Ending | None,
    notes: list[str],
    place: tuple[Stage, int, int],
    progress: tuple[bool, bool],
    is_watched: bool,
    process: Process | None,
) -> Report:
    """`place` has the rank and the world size; `progress` is `is_final` and `reached_limit`."""
    setup, watch = run.setup, run.watch
    setup.note_products(watch)
    trace = run.trace(f"{ending.type}: {ending.text}" if ending else None)
    evidence = diagnosis.Evidence(watch, trace, run.state())
    evidence.nonfinite_state = run.nonfinite_state
    gpu = run.gpu if run.gpu.emulated else _gpu_used(run)
    written = settings_of(setup, gpu, run.tracer.fixed_scale or 1)
    bare = dataclasses.replace(setup, optimizers=[], scalers=[], stepping_scalers=[])
    bare.overflows_at_fixed_scale = written.scaler == "static" and not all(
        math.isfinite(row.grad_norm) for row in trace
    )
    narrow = NARROW_NAMES[setup.narrow_dtype] if setup.narrow_dtype else None
    return Report(
        stage=place[0],
        pid=os.getpid(),
        rank=place[1],
        world_size=place[2],
        time_ns=ending.time_ns if ending else time.time_ns(),
        is_final=progress[0],
        reached_limit=progress[1],
        result=Result(diagnosis.Trial(trace, watch if is_watched else None), narrow, run.values),
        evidence=evidence,
        ending=ending,
        written=written.packed(),
        setup=bare,
        stepping_scalers=[x in (setup.stepping_scalers or setup.scalers) for x in setup.scalers],
        remedies=remedies_for(setup, run.has_narrow_weights),
        has_narrow_weights=run.has_narrow_weights,
        is_training=run.steps.is_training,
        is_on_gpu=run.is_on_gpu,
        first_step=run.steps.first_step,
        models={name: x for name, x in run.models.handles.items() if name in run.models.roots},
        trained_models=[
            name
            for name, root in run.models.roots.items()
            if any(each.requires_grad for each in root.parameters())
        ],
        notes=[*(replay.notes if replay else []), *notes],
        gap=_gap_in(run.steps),
        recorded_failure=replay.recorded_failure if replay else None,
        spike_recurs=replay.spike_recurs if replay else None,
        replay_obstacle=replay.obstacle if replay else None,
        process=process,
    )


def _gap_in(steps: ScriptSteps) -> Gap | None:
    if steps.is_training or not steps.was_stopped_waiting:
        return None
    passes = f"--steps ended the script after {steps.count} forward passes"
    if steps.optimizers:
        return Gap(f"{passes}, before its optimiser took a step; shorten its evaluation", True)
    return Gap(f"{passes}, so any training that follows them was not seen", False)


def process_around(environment: dict[str, str]) -> Process:
    """`environment` is the one that it began with."""
    files = {
        name: file
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
    }
    own = {x for x in (*files.values(), *_main_script()) if owner_of(x) == "user"}
    slow = [x for x in files if x.partition(".")[0] in _SLOW_IMPORTS and "-packages/" in files[x]]
    changed = dict(os.environ.items() - environment.items())
    return Process(
        sys.executable,
        environment,
        sorted(each for each in own if each.endswith(".py")),
        [] if any(name.startswith(_READ_ON_IMPORT) for name in changed) else slow,
        torch.get_num_threads(),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )


def _main_script() -> list[str]:
    """Python takes `__file__` away from a script that has ended."""
    loader = getattr(sys.modules.get("__main__"), "__loader__", None)
    return [path] if isinstance(path := getattr(loader, "path", None), str) else []


def _gpu_used(run: ScriptRun) -> Gpu:
    with without_modes():
        devices = [device_of(model) for model in run.models.roots.values()]
    if not run.is_on_gpu:
        return checks.plain_cpu()
    index = next((x.index for x in devices if x.type == "cuda"), torch.cuda.current_device())
    return real_gpu(
        index, torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    )
