"""Runs clang-tidy in parallel on files that the build compiles with GCC."""

import argparse
import functools
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

# GCC is the judge of compiler warnings, and its precompiled headers are of no use to clang.
GCC_ONLY_FLAGS = {"-Winvalid-pch", "-Werror"}
HEADER = "cmake_pch.hxx"

# A batch lies in the build folder, which may be outside the checkout.
CONFIGURATION = Path(__file__).resolve().parents[2] / ".clang-tidy"


class Command(TypedDict):
    """An entry of a compile database."""

    directory: str
    file: str
    arguments: list[str]
    precompiled: bool
    """Whether the build gives it LibTorch's headers precompiled."""


@functools.cache
def standard_library_flags(compiler: str) -> list[str]:
    """Points clang at the compiler's own headers. It would pick the newest on the machine."""

    def ask(*arguments: str) -> str:
        return subprocess.check_output([compiler, *arguments], stderr=subprocess.STDOUT, text=True)

    listing = ask("-xc++", "-fsyntax-only", "-v", "/dev/null").splitlines()
    folders = [line[1:] for line in listing if line.startswith(" /") and Path(line[1:]).is_dir()]
    flags = [f"-stdlib++-isystem{folder}" for folder in folders if "c++" in Path(folder).parts]
    if sysroot := ask("-print-sysroot").strip():
        flags.append(f"--sysroot={sysroot}")
    return flags


def for_clang(arguments: list[str]) -> list[str]:
    """Drops GCC's precompiled header and flags."""
    compiler, *rest = arguments
    kept: list[str] = []
    for argument in rest:
        if Path(argument).name == HEADER and kept[-1] == "-include":
            kept.pop()
        elif argument not in GCC_ONLY_FLAGS:
            kept.append(argument)
    return ["clang++", *kept, *standard_library_flags(compiler), "-Wno-unknown-warning-option"]


def read_commands(build: Path) -> dict[Path, Command]:
    """One command per source file: clang-tidy would repeat its work for each further one."""
    return {
        Path(entry["file"]).resolve(): Command(
            directory=entry["directory"],
            file=entry["file"],
            arguments=for_clang(shlex.split(entry["command"])),
            precompiled=HEADER in entry["command"],
        )
        for entry in json.loads((build / "compile_commands.json").read_text())
    }


def members_of(batch: Path) -> list[Path]:
    """The files that CMake's unity build compiles as one; none for an ordinary file."""
    if batch.parent.name != "Unity":
        return []
    return [Path(name).resolve() for name in re.findall(r'#include "(.*)"', batch.read_text())]


def plan(commands: dict[Path, Command], sources: list[Path]) -> list[Path]:
    """What to run clang-tidy on. A whole batch is checked as one, and part of one file by file."""
    remaining = set(sources)
    batches = []
    for batch, command in list(commands.items()):
        members = members_of(batch)
        for member in members:
            arguments = [str(member) if a == command["file"] else a for a in command["arguments"]]
            commands[member] = {**command, "file": str(member), "arguments": arguments}
        if members and remaining.issuperset(members):
            remaining.difference_update(members)
            batches.append(batch)
    return batches + [source for source in sources if source in remaining]


def precompile(clang_tidy: Path, commands: dict[Path, Command], result: Path) -> None:
    """Saves two thirds of the time for each file, where clang-tidy has its compiler beside it."""
    compiler = next(clang_tidy.parent.glob("clang++-[0-9]*"), None)
    if compiler is None:
        return
    stub = next(command for source, command in commands.items() if source.stem == HEADER)
    flags = stub["arguments"][1:]
    for option in ("-o", "-c"):
        del flags[flags.index(option) : flags.index(option) + 2]
    # CMake's stub is empty, and lies beside the header.
    header = Path(stub["file"]).with_suffix("")
    subprocess.run(
        [compiler, *flags, "-w", "-fpch-instantiate-templates", "-o", result, header],
        cwd=stub["directory"],
        check=True,
    )
    for command in commands.values():
        if command["precompiled"]:
            command["arguments"] = [*command["arguments"], "-include-pch", str(result)]


def is_clean(clang_tidy: str, database: str, source: Path) -> bool:
    result = subprocess.run(
        [clang_tidy, "--quiet", "-p", database, source, f"--config-file={CONFIGURATION}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0:
        print(result.stdout or f"{source}: clang-tidy crashed\n", end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", required=True)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("sources", type=Path, nargs="+")
    options = parser.parse_args()

    commands = read_commands(options.build)
    sources = plan(commands, [source.resolve() for source in options.sources])
    unbuilt = [source for source in sources if source not in commands]
    for source in unbuilt:
        print(f"{source}: no CMake target compiles this file")
    built = [source for source in sources if source in commands]

    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(options.jobs) as pool:
        if sum(commands[source]["precompiled"] for source in built) > 2:
            precompile(Path(options.clang_tidy), commands, Path(database, "libtorch.pch"))
        # clang-tidy refuses a database with other keys.
        entries = [
            {key: value for key, value in command.items() if key != "precompiled"}
            for command in commands.values()
        ]
        Path(database, "compile_commands.json").write_text(json.dumps(entries))
        clean = list(pool.map(functools.partial(is_clean, options.clang_tidy, database), built))
    return 0 if all(clean) and not unbuilt else 1


if __name__ == "__main__":
    sys.exit(main())
