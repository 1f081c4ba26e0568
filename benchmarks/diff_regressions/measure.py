"""Runs one script under two releases of Transformers, and holds `diff` to what was reported.

It installs each release from PyPI into the folder that it is given.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

ISSUES = "https://github.com/huggingface/transformers"


class Case(NamedTuple):
    report: str
    releases: tuple[str, str]
    arguments: str
    expected: dict[str, str] | None
    """Fields of the first difference, or None for an upgrade that must stay green."""


CASES = {
    "the loss under accumulation was a mean of means": Case(
        f"{ISSUES}/pull/34191", ("4.45.2", "4.46.3"), "llama --micro-batches 2", {"kind": "loss"}
    ),
    "the loss grew with accumulation, for a model that takes no loss_kwargs": Case(
        f"{ISSUES}/pull/35438",
        ("4.47.1", "4.48.0"),
        "bert --micro-batches 2",
        {"kind": "gradient_factor"},
    ),
    "Gemma had the exact GELU, and was trained with the approximate one": Case(
        "https://github.com/TransformerLensOrg/TransformerLens/pull/596",
        ("4.38.2", "4.39.3"),
        "gemma",
        {"module": "model.layers.0.mlp.act_fn", "op": "aten::gelu"},
    ),
    "an upgrade without accumulation": Case("", ("4.45.2", "4.48.0"), "llama", None),
}
# What those releases need in place of the environment's own.
COMPANIONS = {
    "4.3": ["tokenizers==0.15.2", "accelerate==0.28.0", "peft==0.10.0"],
    "4.45": ["tokenizers==0.20.3", "accelerate==1.1.1"],
    "4.46": ["tokenizers==0.20.3", "accelerate==1.1.1"],
    "4.47": ["tokenizers==0.21.4", "accelerate==1.1.1"],
    "4.48": ["tokenizers==0.21.4", "accelerate==1.1.1"],
}
FOR_ALL = ["huggingface_hub==0.26.5", "requests", "urllib3", "charset-normalizer"]


def installed(release: str, folder: Path) -> Path:
    target = folder / release / "site-packages"
    if not (target / "transformers").exists():
        (own,) = (each for start, each in COMPANIONS.items() if release.startswith(start))
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        packages = [f"transformers=={release}", *own, *FOR_ALL]
        subprocess.run([*pip, "--target", target, *packages], check=True)
    return target


def answer_for(case: Case, folder: Path) -> Any:
    script = Path(__file__).absolute().with_name("fine_tune.py")
    program = [sys.executable, "-m", "amp_regress"]
    with tempfile.TemporaryDirectory() as work:
        for release in case.releases:
            path = os.pathsep.join(
                [str(installed(release, folder)), os.environ.get("PYTHONPATH", "")]
            )
            options = ["--emulate", "a100", "--trace-ops", "--out", release]
            subprocess.run(
                [*program, "python", *options, script, *case.arguments.split()],
                cwd=work,
                env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
                check=True,
            )
        subprocess.run([*program, "diff", *case.releases, "--out", "diff"], cwd=work, check=False)
        return json.loads(Path(work, "diff/diff.json").read_text())


def main(folder: Path) -> bool:
    results = {}
    for name, case in CASES.items():
        print(f"\n== {name} {case.report}", flush=True)
        answer = answer_for(case, folder)
        is_different = answer["verdict"] == "different"
        results[name] = (
            not is_different
            if case.expected is None
            else is_different and case.expected.items() <= answer["first_difference"].items()
        )
    for name, is_right in results.items():
        print(f"{'right' if is_right else 'WRONG'}: {name}")
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()))
