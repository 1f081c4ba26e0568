"""Runs what follows `python` on a command line, in an interpreter that has started already."""

import builtins
import importlib.machinery
import os
import pickle
import pkgutil
import runpy
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amp_regress._script.inside.source_edits import code_of


@dataclass(frozen=True)
class MainProgram:
    target: str
    """The script, the module or the code."""
    flags: list[str]
    argv: list[str]
    orig_argv: list[str]
    path: list[str]

    @staticmethod
    def of_this_process() -> "MainProgram | None":
        """Call it as Python starts. None for a program that is read from standard input."""
        if sys.argv[0] in ("", "-"):
            return None
        *flags, target = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        if sys.argv[0] in ("-m", "-c"):
            # The letter may end a run of flags, as in -um, and the target may be joined to it.
            is_apart = bool(flags) and flags[-1].startswith("-") and flags[-1][-1] == sys.argv[0][1]
            before, _, joined = (flags.pop() if is_apart else target).partition(sys.argv[0][1])
            flags, target = flags + [before] * (before != "-"), target if is_apart else joined
        return MainProgram(target, flags, sys.argv, sys.orig_argv, sys.path)

    def run(self) -> None:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        if "__mp_main__" in sys.modules:
            sys.modules["__mp_main__"] = main
        vars(main)["__builtins__"] = builtins
        sys.argv, sys.orig_argv, sys.path[:] = self.argv, self.orig_argv, self.path
        run_module: Any = vars(runpy)["_run_module_as_main"]  # As the interpreter does.
        file = os.path.abspath(self.target)  # noqa: PTH100  Unlike Path.absolute, it drops "..".
        if self.argv[0] == "-c":
            _put_first_on_path("")
            exec(compile(self.target, "<string>", "exec", dont_inherit=True), vars(main))
        elif self.argv[0] == "-m":
            _put_first_on_path(str(Path.cwd()))
            run_module(self.target)
        elif pkgutil.get_importer(file) is not None:  # A folder or a zip file.
            sys.path.insert(0, file)
            run_module("__main__", False)
        else:
            _put_first_on_path(str(Path(file).resolve().parent))
            loader = importlib.machinery.SourceFileLoader("__main__", file)
            vars(main).update(__file__=file, __cached__=None, __loader__=loader)
            exec(code_of(file), vars(main))


def restart_with_edits(program: MainProgram) -> None:
    """The interpreter would read the main script past the import system, and miss its edits."""
    if program.target != __file__:
        words = [*program.flags, __file__, pickle.dumps(program).hex()]
        os.execv(sys.executable, [sys.executable, *words])


def _put_first_on_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


if __name__ == "__main__":
    pickle.loads(bytes.fromhex(sys.argv[1])).run()
