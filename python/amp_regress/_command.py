"""The `amp_regress` command: the C++ program, run against this environment's PyTorch."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from amp_regress import _installation
from amp_regress._installation import pytorch


def main() -> NoReturn:
    if sys.argv[1:2] in (["check"], ["python"]):
        from amp_regress._script import command

        sys.exit(command.main(sys.argv[1:]))
    try:
        layer = _installation.layer_folder()
    except ImportError as error:
        _fail(str(error))
    program = layer / "bin/amp_regress"
    if not program.exists() and (build := os.environ.get("AMP_REGRESS_BUILD")):
        program = Path(build, "bin/amp_regress")
    if not program.exists():
        _fail(f"{program} is missing. In a checkout, run ./amp_regress.")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, [str(program), *sys.argv[1:]], os.environ | _locations())


def _locations() -> dict[str, str]:
    """Shows the program its libraries and goldens, which are not beside a layer in the cache."""
    torch = pytorch.installed()
    folders: list[Path | str | None] = [_installation.find_built_file("lib"), torch.root / "lib"]
    # The wheel's NVRTC, which cuDNN's attention uses, loads its builtins by name.
    nvrtc = (torch.folder.parent / "nvidia" / name / "lib" for name in ("cu13", "cuda_nvrtc"))
    folders += [folder for folder in nvrtc if folder.is_dir()]
    folders.append(os.environ.get("LD_LIBRARY_PATH"))
    locations = {"LD_LIBRARY_PATH": ":".join(str(folder) for folder in folders if folder)}
    if share := _installation.find_built_file("share"):
        locations["AMP_REGRESS_SHARE"] = str(share)
    return locations


def _fail(message: str) -> NoReturn:
    print(f"amp_regress: {message}", file=sys.stderr)
    sys.exit(2)
