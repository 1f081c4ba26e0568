"""From a failing run to a green test, on a copy of this folder. Each command is a new process."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path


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
    print(f"\nThe first fix: {fix['change']}\n$ git apply fix.patch", flush=True)
    subprocess.run(["git", "apply", "fix.patch"], cwd=folder, check=True)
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
