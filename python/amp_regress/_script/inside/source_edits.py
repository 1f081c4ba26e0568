"""Gives a rerun its patched code and configuration as Python reads them, and changes no file."""

import builtins
import contextlib
import functools
import gc
import importlib.machinery
import io
import linecache
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from amp_regress._patches.live import edited_functions
from amp_regress._patches.patch import CONFIGS, EditedFile, lines_in

_edited: dict[str, EditedFile] = {}
_for_good = contextlib.ExitStack()


def code_of(file: str) -> CodeType:
    return edited_code(file) or compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)


def apply_at_import(files: Sequence[EditedFile]) -> None:
    if not files:
        return
    _edited.update({os.path.realpath(each.path): each for each in files})
    loader: Any = importlib.machinery.SourceFileLoader
    get_code, read_script = loader.get_code, vars(runpy)["_get_code_from_file"]

    def get_edited_code(self: Any, name: str) -> Any:
        return edited_code(self.path) or get_code(self, name)

    def read_edited_script(*arguments: str) -> Any:
        """multiprocessing's children get the main script this way."""
        found, code = read_script(*arguments), edited_code(arguments[-1])
        return (code or found[0], *found[1:]) if isinstance(found, tuple) else code or found

    loader.get_code, vars(runpy)["_get_code_from_file"] = get_edited_code, read_edited_script
    modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    loaded = {each.get("__file__") for each in modules if each.get("__name__") != "__main__"}
    if by_the_server := [each for each in files if each.path in loaded]:
        gc.unfreeze()  # Or its functions would not be found.
        _for_good.enter_context(edited_functions(by_the_server))


def read_from_copies(copies: Mapping[str, Path]) -> None:
    """Each file keeps its path, so that those it includes are found."""
    original = io.open

    class Opener:  # Unlike a function, it does not become a method of a class that holds it.
        def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if isinstance(file, str | bytes | os.PathLike) and set(mode) <= set("rbt"):
                file = copies.get(os.fsdecode(os.path.realpath(file)), file)
            return original(file, mode, *args, **kwargs)

    if copies:
        builtins.open = io.open = functools.update_wrapper(Opener(), original)


def follow_configs(note: Callable[[str, int], None]) -> None:
    """From now on, it gets the real path and the flags of each that Python opens."""

    def on_event(event: str, details: tuple[Any, ...]) -> None:
        is_named = event == "open" and isinstance(details[0], str | bytes | os.PathLike)
        if is_named and (name := os.fsdecode(details[0])).endswith(CONFIGS):
            with contextlib.suppress(OSError, ValueError):
                note(os.path.realpath(name), details[2])

    sys.addaudithook(on_event)


def edited_code(file: str) -> CodeType | None:
    if (edited := _edited.get(os.path.realpath(file))) is None:
        return None
    # Triton and TorchScript compile a function's text, which they find by its line numbers.
    if len(lines := lines_in(edited.text)) == len(lines_in(edited.original)):
        linecache.cache[file] = len(edited.text), None, lines, file
    return compile(edited.tree(), file, "exec", dont_inherit=True)
