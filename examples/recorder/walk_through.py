"""From a failing run to a green test, on a copy of this folder. Each command is a new process."""

import argparse
import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

PLACE_OF_FIX = "    # The lines that explain suggests go here.\n"


def run(folder: Path, *arguments: str, status: int = 0) -> None:
    print("\n$ python", *arguments, flush=True)
    result = subprocess.run([sys.executable, *arguments], cwd=folder, stderr=subprocess.STDOUT)
    if result.returncode != status:
        sys.exit(f"that should have ended with status {status}, not {result.returncode}")


def main(folder: Path, seed: str) -> None:
    shutil.copytree(Path(__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
    run(folder, "train.py", ".", "--steps", "150", "--seed", seed)
    run(folder, "train.py", ".", "--steps", "1000", status=1)
    (recording,) = (folder / "recordings").iterdir()
    run(folder, "explain_failure.py", f"recordings/{recording.name}")
    run(folder, "-m", "pytest", "-q", "--amp-explain=off", status=1)

    fix = json.loads((folder / "explain.json").read_text())["fixes"][0]
    print(f"\nPasting the first fix into delivery.py: {fix['change']}")
    source = folder / "delivery.py"
    lines = textwrap.indent(fix["pytorch"] + "\n", "    ")
    source.write_text(source.read_text().replace(PLACE_OF_FIX, lines))
    run(folder, "-m", "pytest", "-q")
    run(folder, "train.py", ".", "--steps", "1000")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--seed", default="0")
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists; name a new folder")
    main(options.folder, options.seed)
