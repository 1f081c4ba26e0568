"""Sets watch and explain beside detect_anomaly and Transformers' DebugUnderflowOverflow.

Prints what each says on the loops of five_failures.py, then what each costs.
"""

import argparse
import contextlib
import io
import re
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from five_failures import CASES, Case, Loop, with_scaler
from torch import nn
from torch.nn import functional
from transformers.debug_utils import DebugUnderflowOverflow

import amp_regress

SILENT = "nothing"


def first_error(loop: Loop, steps: int, kind: type[Exception]) -> tuple[int, str] | None:
    for step in range(steps):
        try:
            loop[1]()
        except kind as error:
            return step, str(error)
    return None


def ask_detect_anomaly(case: Case, loop: Loop) -> str:
    with torch.autograd.detect_anomaly():
        found = first_error(loop, case.steps, RuntimeError)
    if found is None:
        return SILENT
    node = re.search("Function '(.*)' returned nan", found[1])
    assert node, found[1]
    return f"step {found[0]}, {node[1]}"


def ask_debug_underflow_overflow(case: Case, loop: Loop) -> str:
    debugger: Any = DebugUnderflowOverflow
    frames = debugger(loop[0]).frames
    with contextlib.redirect_stdout(io.StringIO()):
        found = first_error(loop, case.steps, ValueError)
    if found is None:
        return SILENT
    assert "inf/nan detected" in found[1], found[1]
    heading = re.search(r"^ +([\w.]+) \w+$", frames[-1], re.MULTILINE)
    assert heading, frames[-1]
    return f"step {found[0]}, module {heading[1]}"


def ask_watch(case: Case, loop: Loop) -> str:
    with amp_regress.watch(loop[0], loss_scale=case.loss_scale) as watch:
        for _ in range(case.steps):
            loop[1]()
    fault = watch.first_fault
    if fault is None:
        return SILENT
    return f"step {fault.step}, {fault.phase}, {fault.module or 'outside the model'}, {fault.op}"


def ask_explain(case: Case, loop: Loop) -> str:
    answer = amp_regress.explain(*loop, steps=case.steps, loss_scale=case.loss_scale)
    if answer.cause == "none":
        return SILENT
    return f"{answer.cause}; {', '.join(fix.kind for fix in answer.fixes) or 'no fix'}"


TOOLS = {
    "detect_anomaly": ask_detect_anomaly,
    "DebugUnderflowOverflow": ask_debug_underflow_overflow,
    "watch": ask_watch,
    "explain": ask_explain,
}


def answers(case: Case) -> dict[str, str]:
    said = {}
    for tool, ask in TOOLS.items():
        with amp_regress.emulate(case.gpu), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            said[tool] = ask(case, case.build())
    return said


def resnet() -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    model = torchvision.models.resnet18(num_classes=10)
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
    return model, lambda: functional.cross_entropy(model(images), labels)


def gpt() -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    library: Any = transformers
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 1000}
    model = library.GPT2LMHeadModel(library.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(1000, (4, 64))
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


def costs(build: Callable[[], Loop], rounds: int) -> dict[str, float]:
    """Each tool's CPU time for a step on the plain CPU in fp32, over that of the step alone."""
    loop, hooked = with_scaler(*build()), with_scaler(*build())
    debugger: Any = DebugUnderflowOverflow
    debugger(hooked[0])
    ways: dict[str, tuple[Loop, Callable[[], contextlib.AbstractContextManager[Any]]]] = {
        "alone": (loop, contextlib.nullcontext),
        "detect_anomaly": (loop, torch.autograd.detect_anomaly),
        "DebugUnderflowOverflow": (hooked, contextlib.nullcontext),
        "watch": (loop, lambda: amp_regress.watch(loop[0])),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, ((_, step), context) in ways.items():
            began = time.process_time()
            with context():
                for _ in range(4):
                    step()
            seconds[name].append(time.process_time() - began)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    return {name: median / medians["alone"] for name, median in medians.items() if name != "alone"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 leaves it out")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}, Transformers {transformers.__version__}; emulated GPUs")
    for case in CASES:
        print(case.name)
        for tool, answer in answers(case).items():
            print(f"  {tool:24}{answer}")
    warnings.simplefilter("ignore")
    for build in (resnet, gpt) if rounds else ():
        print(f"cost of a step of {build.__name__}")
        for tool, ratio in costs(build, rounds).items():
            print(f"  {tool:24}{ratio:.2f}x")


if __name__ == "__main__":
    main()
