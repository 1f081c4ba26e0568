"""The command line of `amp_regress check`. This module does not import PyTorch."""

import argparse
import importlib.machinery
import importlib.util
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from amp_regress._patches.cells import read_cells
from amp_regress._script.help_notes import NOTES

EXIT_BAD_CALL = 2
EXIT_INTERRUPTED = 128 + signal.SIGINT
_ASSIGNMENT = re.compile(r"\w+=")


class BadCall(Exception):
    """Its text is the one line that the user gets."""


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    """As the user would type it."""
    is_own_python: bool = False
    """Its first word stands for the interpreter that runs the check."""

    @property
    def to_start(self) -> list[str]:
        if self.is_notebook:
            return [sys.executable, "-m", "amp_regress._script.notebooks", *self.words]
        if self.is_own_python:
            return [sys.executable, *self.words[1:]]
        # By way of a program that has our library, which then sees the command start.
        is_path = "=" in self.words[0] and not _ASSIGNMENT.match(self.words[0])
        return ["env"] * (not is_path) + list(self.words)

    @property
    def is_notebook(self) -> bool:
        return self.words[0].lower().endswith(".ipynb")

    @property
    def has_stages(self) -> bool:
        program = Path(next((x for x in self.words if not _ASSIGNMENT.match(x)), "")).name
        return program in ("bash", "dash", "make", "sh", "zsh") or program.endswith(".sh")

    @property
    def name(self) -> str:
        """Of its script, or else of its program."""
        if self.words[:2] == ("python", "-m") and self.words[2:]:
            return self.words[2]
        return next((x for x in self.words if x.endswith((".py", ".sh"))), self.words[0])

    @property
    def project_folder(self) -> Path | None:
        return Path(self.name).parent if os.path.isfile(self.name) else None  # noqa: PTH113


@dataclass(frozen=True)
class Options:
    command: Command
    gpus: tuple[str, ...] = ()
    steps: int | None = None
    explain: bool = False
    write: bool = False
    allow: tuple[str, ...] = ()
    record: Path | None = None
    recording: Path | None = None
    out: Path | None = None
    verbose: bool = False
    trace_ops: bool = False
    golden: Path | None = None
    accept: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadCall(f"{message}; see amp_regress check --help")


def _parser() -> _Parser:
    parser = _Parser(
        prog="amp_regress check",
        usage="%(prog)s [OPTION...] COMMAND [ARG...]\n"
        "       amp_regress check [OPTION...] NOTEBOOK.ipynb\n"
        "       amp_regress python [OPTION...] (SCRIPT | -m MODULE) [ARG...]",
        description="Runs a command as you would, and finds its mixed-precision faults.",
        epilog=NOTES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--emulate",
        metavar="GPUS",
        help="run on the CPU as this GPU, or once for each of a list such as t4,a100, or all; by "
        "default this machine's GPU, or else a recording's, or else a100",
    )
    add("--steps", type=step_count, metavar="N", help="end the command after N steps")
    add(
        "--explain",
        action="store_true",
        help="also compare the loss with fp32's, find the cause, and verify fixes by rerunning",
    )
    add(
        "--write",
        action="store_true",
        help="let the command's first run write its files and reach its trackers",
    )
    add(
        "--allow",
        action="append",
        metavar="RULE",
        help="set a fault or finding aside by its place or kind; may be repeated",
    )
    add("--record", type=_path, metavar="DIR", help="save a step that fails or spikes here")
    add(
        "--recording",
        type=_path,
        metavar="DIR",
        help="replay this recording in place of the script's first step",
    )
    add(
        "--out",
        type=_path,
        metavar="DIR",
        help="write explain.json, report.html and any fix.patch here, and keep the command's files "
        "in written/; for a list of GPUs, in a folder for each",
    )
    add("--trace-ops", action="store_true", help="also store under --out what diff needs")
    add(
        "--golden",
        type=_path,
        metavar="DIR",
        help="fail if rounding does not explain how the run differs from the golden there; --out "
        "then also gets diff.json, diff.html and junit.xml",
    )
    add("--accept", action="store_true", help="record that golden, and compare nothing")
    add(
        "-v",
        "--verbose",
        action="store_true",
        help="also show the op's tensors, every finding, the headroom, and the fixes that failed",
    )
    add("-m", dest="is_module", action="store_true", help=argparse.SUPPRESS)
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a folder")
    return Path(text).absolute()


def parse(arguments: Sequence[str]) -> Options:
    """`arguments` begin with `check` or `python`."""
    parser = _parser()
    given = parser.parse_args(arguments[1:])
    # Taken from the end, since argparse drops a "--" that is the command's.
    words = list(arguments[len(arguments) - len(given.words) :])
    words = words[words[:1] == ["--"] :]
    is_short = arguments[0] == "python"
    if not words:
        parser.error(f"name the {'script' if is_short else 'command'} to run")
    if given.is_module and not is_short:
        parser.error("-m has to follow python")
    if given.record and given.recording:
        parser.error("--record and --recording do not go together")
    if given.trace_ops and not given.out:
        parser.error("--trace-ops needs --out DIR")
    if given.accept and not given.golden:
        parser.error("--accept needs --golden DIR")
    if given.golden and given.out and given.golden.resolve() == given.out.resolve():
        parser.error("--golden and --out need a folder each")
    gpus = () if given.emulate is None else given.emulate.lower().split(",")
    if Command(tuple(words)).is_notebook and not given.is_module:
        command = _notebook_command(words)
    else:
        command = _python_command(words, given.is_module) if is_short else _command(words)
    return Options(
        command,
        tuple(name.strip() for name in gpus),
        given.steps,
        given.explain,
        given.write,
        tuple(given.allow or ()),
        given.record,
        given.recording,
        given.out,
        given.verbose,
        given.trace_ops,
        given.golden,
        given.accept,
    )


def _notebook_command(words: list[str]) -> Command:
    if words[1:]:
        raise BadCall(f"{words[0]} takes no arguments; options go ahead of it")
    read_cells(Path(words[0]))
    return Command(tuple(words))


def _python_command(words: list[str], is_module: bool) -> Command:
    if not is_module and not Path(words[0]).exists():
        raise BadCall(f"{words[0]}: no such script")
    package = words[0].partition(".")[0]
    is_local = importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
    if is_module and not (package and (is_local or importlib.util.find_spec(package))):
        raise BadCall(f"{words[0]}: no such module")
    return Command(("python", *["-m"] * is_module, *words), is_own_python=True)


def _command(words: list[str]) -> Command:
    program = words[0]
    if _ASSIGNMENT.match(program) or shutil.which(program):
        if program == "python" and words[1:] and words[1].endswith(".py"):
            _python_command(words[1:], False)
        return Command(tuple(words))
    if program == "python":
        return Command(tuple(words), is_own_python=True)
    # The environment that has amp_regress need not be activated.
    if beside := shutil.which(program, path=Path(sys.executable).parent):
        return Command((beside, *words[1:]))
    if Path(program).is_file():
        runner = "python" if program.endswith(".py") else "bash"
        raise BadCall(
            f"{program} is no program; try amp_regress check {runner} {shlex.join(words)}"
        )
    raise BadCall(f"{program}: no such command")
