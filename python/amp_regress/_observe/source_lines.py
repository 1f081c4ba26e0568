"""Tells the user's code from libraries', so that a fault or an exception gets the right line."""

import functools
import inspect
import os
import re
import sysconfig
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch

from amp_regress._core import diagnosis

OWN_FOLDER = f"{Path(__file__).parent.parent}{os.sep}"
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"


@functools.cache
def owner_of(file: str) -> Literal["user", "library", "hidden"]:
    """PyTorch, Python and amp_regress are hidden: no fault is theirs to mend."""
    if file.startswith((OWN_FOLDER, _TORCH_FOLDER, "<frozen ")):
        return "hidden"
    if "/site-packages/" in file or "/dist-packages/" in file:
        return "library"
    return "hidden" if file.startswith(sysconfig.get_path("stdlib") + os.sep) else "user"


def users_frames() -> Iterator[types.FrameType]:
    """Those on this thread's stack, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return (frame for frame in frames if owner_of(frame.f_code.co_filename) == "user")


def shown_path(file: str) -> str:
    path = Path(re.split("/(?:site|dist)-packages/", file)[-1])
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def raised_error(error: BaseException) -> diagnosis.RaisedError:
    walk = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in walk]
    return raised_at(type(error).__name__, text_of(error), lines)


def raised_at(kind: str, text: str, lines: list[tuple[str, int]]) -> diagnosis.RaisedError:
    """`lines` are those of its traceback, outermost first."""
    shown = [each for each in reversed(lines) if owner_of(each[0]) != "hidden"]
    source = shown[0] if shown else None
    own = next((each for each in shown if owner_of(each[0]) == "user"), None)
    return diagnosis.RaisedError(kind, text, source, None if own is source else own)


def text_of(error: BaseException) -> str:
    return str(error).encode(errors="backslashreplace").decode()


diagnosis.read_python_frames(owner_of)
