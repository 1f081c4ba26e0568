"""What `diff` lists as changed between two runs: packages, switches, arguments and source files."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from amp_regress._core import numerics_revision
from amp_regress._observe.source_lines import owner_of, shown_path
from amp_regress._recording.environment import backend_flags
from amp_regress._script.inside.run import ScriptRun

_VARIABLES = (
    "ACCELERATE_MIXED_PRECISION",
    "CUBLAS_WORKSPACE_CONFIG",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "cudnn", "math")
# A golden is committed, so it must not hold the value of --hub_token or --api-key.
_SECRET = re.compile(r"(token|key|secret|password|passwd|credentials?|auth)$", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
_FLAG = re.compile(r"--?[A-Za-z]")


def surroundings(run: ScriptRun) -> dict[str, str]:
    is_on_real_gpu = not run.gpu.emulated and run.is_on_gpu
    found = {
        "python": platform.python_version(),
        "GPU": torch.cuda.get_device_name() if is_on_real_gpu else f"emulated {run.gpu.profile}",
        "numerics revision": numerics_revision if run.gpu.emulated else None,
        "precision": run.watch.narrow_dtype() or "fp32",
        "optimiser": ", ".join(sorted({type(x).__name__ for x in run.steps.optimizers})) or None,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        **{
            f"{name} attention": getattr(torch.backends.cuda, f"{name}_sdp_enabled")()
            for name in _ATTENTION_BACKENDS
        },
        **backend_flags(),
        **{name: os.environ.get(name) for name in _VARIABLES},
        **dict(_modules()),
        "script": Path(sys.argv[0]).name if sys.argv else None,
        **arguments_in(sys.argv[1:]),
    }
    return {_in_utf8(key): _in_utf8(str(x)) for key, x in found.items() if x is not None}


def arguments_in(words: Sequence[str]) -> dict[str, str]:
    """By flag, so that only those that changed are listed."""
    values: dict[str, list[str]] = {}
    flag = ""
    for word in words:
        name, is_assignment, value = word.partition("=")
        if _FLAG.match(word) or (is_assignment and re.fullmatch(r"[+\w.]+", name)):
            values.setdefault(name, []).extend([value] if is_assignment else [])
            flag = "" if is_assignment else name
        else:
            values.setdefault(flag, []).append(word)
    return {
        f"argument {name}" if name else "arguments": "(hidden)"
        if _SECRET.search(name)
        else _LOGIN_IN_URL.sub("", " ".join(given)) or "given"
        for name, given in values.items()
    }


def _modules() -> Iterator[tuple[str, str]]:
    """The version of each package, and a digest of each of the user's own files."""
    for name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        file = members.get("__file__") or getattr(members.get("__loader__"), "path", None)
        if not isinstance(file, str):
            continue
        version = members.get("__version__")
        if version is None and "." not in name and type(module) is not types.ModuleType:
            # A lazy module, as that of Transformers is, must not be asked for anything.
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                version = importlib.metadata.version(name)
        if "." not in name and isinstance(version, str):
            if name not in sys.stdlib_module_names and not name.startswith("_"):
                yield name, version
        elif file.endswith(".py") and owner_of(file) == "user":
            path = Path(file).absolute()
            with contextlib.suppress(OSError):
                if path.is_relative_to(Path.cwd()) or name == "__main__":
                    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
                    yield f"file {path.name if name == '__main__' else shown_path(file)}", digest


def _in_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
