"""Finds the compiled parts, and checks that they fit the installed PyTorch before any is loaded."""

import importlib.util
import runpy
import sys
from pathlib import Path

_REINSTALL = (
    "Build it against this PyTorch: pip install --no-build-isolation --no-cache-dir "
    "--force-reinstall --no-deps SOURCE, where SOURCE is amp_regress's folder or git URL."
)


def built_file(name: str) -> Path:
    """A file that the build puts in the package."""
    for folder in sys.modules[__package__].__path__:
        if (path := Path(folder, name)).exists():
            return path
    raise ImportError(
        f"amp_regress is not built: it has no {name}. Install it with pip, or, in a checkout, run "
        "ci/test and set AMP_REGRESS_BUILD to the build folder."
    )


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError(f"amp_regress needs PyTorch {_built_for()}, and none is installed.")
    return Path(spec.origin).parent


def check_torch_version() -> None:
    """PyTorch's C++ interface changes with each release, and a mismatch can crash at any call."""
    if (torch := sys.modules.get("torch")) is not None:
        found = str(torch.__version__)
    else:
        found = runpy.run_path(str(torch_folder() / "version.py"))["__version__"]
    if _release(found) != _release(_built_for()):
        raise ImportError(
            f"amp_regress was built for PyTorch {_built_for()}, but PyTorch {found} is installed. "
            + _REINSTALL
        )


def _built_for() -> str:
    return built_file("built_for.txt").read_text().strip()


def _release(version: str) -> str:
    """The CPU and CUDA builds of a release share their interface, and differ after the plus."""
    return version.partition("+")[0]
