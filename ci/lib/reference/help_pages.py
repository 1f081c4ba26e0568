"""The pages that repeat what the commands' help says."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

GROUPS = {
    "causes": "An explanation names one of these causes, from what it saw and from its reruns.",
    "findings": "A finding is damage that stays finite, and is visible at one op. It fails a check "
    "whatever the loss\ndoes, unless you [allow it](../how-to/allow_a_fault.md). Findings are "
    "ranked in the order below, and within\na kind by size. "
    "[How a run is diagnosed](../explanation/diagnosis.md#findings) has the method.",
    "outcomes": "A run has the first of these outcomes that applies.",
}
WIDTH = 100


@dataclass(frozen=True)
class Program:
    file: Path

    def output(self, *arguments: str) -> str:
        return subprocess.check_output([self.file, *arguments], encoding="utf-8")


def group_page(program: Program, group: str) -> list[str]:
    parts = [
        f"# {group.capitalize()}",
        f"{GROUPS[group]}\n`amp_regress help NAME` prints the same entry in the terminal.",
    ]
    for name, text in re.findall(r"^(\w+)\n((?:  .*\n|\n)+)", program.output("help", group), re.M):
        body = textwrap.dedent(text).strip()
        parts += [f"## {name}", re.sub(r"^(To confirm:|To fix:)", r"**\1**", body, flags=re.M)]
    return parts


def command_line(program: Program, root: Path) -> list[str]:
    general = program.output("--help")
    commands = re.findall(r"^  (\w+)", general.partition("SUBCOMMANDS:")[2].split("\n\n")[0], re.M)
    helps = {"amp_regress": general}
    for command in (each for each in commands if each != "python"):
        text = _script_help(root) if command == "check" else program.output(command, "--help")
        helps[f"amp_regress {command}"] = text
    parts = [
        "# The command line",
        "[`amp_regress check`](#amp_regress-check) checks your own command, and "
        "[pytest](#pytest) your own tests. The other\ncommands run the built-in scenarios.",
    ]
    for command, text in helps.items():
        parts += [f"## {command}", f"```text\n{text.rstrip()}\n```"]
    return [*parts, "## pytest", f"```text\n{_pytest_help(root)}\n```"]


def _script_help(root: Path) -> str:
    """Through the command's own entry point, which does not wait for PyTorch."""
    call = [sys.executable, "-c", "import amp_regress._command as c; c.main()", "check", "--help"]
    environment = os.environ | {"PYTHONPATH": str(root / "python"), "COLUMNS": "82"}
    return subprocess.check_output(call, env=environment, encoding="utf-8")


def _pytest_help(root: Path) -> str:
    """Without pytest's own options, which differ from one release to the next."""
    sys.path.insert(0, str(root / "python"))
    parser = argparse.ArgumentParser(
        usage="pytest [OPTION...]",
        add_help=False,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=WIDTH),
    )
    group = SimpleNamespace(addoption=parser.add_argument)
    plugin = importlib.import_module("amp_regress.pytest_plugin")
    plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group))
    return parser.format_help().rstrip()
