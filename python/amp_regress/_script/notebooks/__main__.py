"""Runs a notebook's cells in order, in its folder. IPython is loaded only if one needs it."""

import ast
import asyncio
import builtins
import functools
import importlib.util
import inspect
import io
import os
import re
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from amp_regress._patches.cells import as_python, read_cells
from amp_regress._script.inside.source_edits import edited_code


def run(notebook: Path) -> None:
    cells = read_cells(notebook)
    os.chdir(notebook.resolve().parent)
    os.environ["MPLBACKEND"] = "agg"  # So that no plot waits for its window to be closed.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A cell may print any text, in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.argv, sys.path[0] = [notebook.name], str(Path.cwd())
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    # Libraries that look for IPython find none, as in any script.
    vars(main).update(__builtins__=builtins, get_ipython=_shell)
    vars(builtins).update(display=_display)
    for name, source in cells.items():
        code = edited_code(name) or _compiled(name, as_python(source))
        if inspect.iscoroutine(result := eval(code, vars(main))):
            asyncio.run(result)


def _compiled(name: str, source: str) -> Any:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    has_ipython = importlib.util.find_spec("IPython") is not None
    # A cell of one line may leave out a magic's %, as in `pip install timm` or `ls`.
    if not (has_ipython and re.match(r"\s*(cd|ls|pwd)\b", source)):
        try:
            return compile(source, name, "exec", flags, dont_inherit=True)
        except SyntaxError:
            if not (has_ipython or re.search(r"[%!?]", source)):
                raise
    # IPython drops the empty lines ahead of a cell.
    ahead = source[: len(source) - len(source.lstrip())].count("\n")
    translated = "\n" * ahead + _shell().transform_cell(source)
    return compile(translated, name, "exec", flags, dont_inherit=True)


def _display(*values: object, **_: object) -> None:
    print(*values, sep="\n")


@functools.cache
def _shell() -> Any:
    try:
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config
    except ImportError:
        raise NameError("magics and shell lines need IPython; pip install ipython") from None
    shell: Any = InteractiveShell
    settings = Config({"HistoryManager": {"enabled": False}})
    with tempfile.TemporaryDirectory() as profile:  # It would make one in the user's home.
        return shell.instance(
            config=settings, ipython_dir=profile, user_module=sys.modules["__main__"]
        )


if __name__ == "__main__":
    run(Path(sys.argv[1]))
