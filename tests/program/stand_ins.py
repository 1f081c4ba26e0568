"""A machine with GPUs, as far as the parent process can tell."""

import json
import sys
from pathlib import Path

H100 = "9.0 NVIDIA H100 80GB HBM3"
T4 = "7.5 Tesla T4"
GTX1660 = "7.5 NVIDIA GeForce GTX 1660 Ti"


def driver(build, *gpus):
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus)))),
        "LD_LIBRARY_PATH": str(build / "stub_driver"),
        "STUB_DRIVER_GPUS": ",".join(gpus),
    }


def machine(build, *gpus, profile="h100", faults=None):
    """The environment in which these cards compute as the emulated `profile`."""
    return driver(build, *gpus) | {
        "LD_LIBRARY_PATH": f"{build}/stub_driver:{build}/stand_ins",
        "LD_PRELOAD": "libamp_regress_cuda_hooks.so",
        "AMP_REGRESS_WORKER_WRAPPER": "env -u LD_PRELOAD "
        f"{sys.executable} -S {Path(__file__).with_name('stand_in_worker.py')}",
        "STAND_IN_PROFILE": profile,
        "STAND_IN_FAULTS": json.dumps(faults or {}),
    }


def jobs(program):
    """What the workers were given since the last call."""
    log = program.folder / "jobs.jsonl"
    lines = log.read_text().splitlines()
    log.unlink()
    return [json.loads(line) for line in lines]
