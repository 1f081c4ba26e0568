"""Makes downloads last that went to a cache which the command chose only as it ran.

Landlock cannot be told of such a folder afterwards, so these downloads are private at first.
"""

import contextlib
import fnmatch
import os
import re
import shutil
import tempfile
from pathlib import Path

from amp_regress._script.sandbox import caches

# The Hub's client makes such a folder for each repository, also where `cache_dir` tells it to.
_REPOSITORY = re.compile(r"(models|datasets|spaces|kernels)--.+")
_UNFINISHED = (".incomplete", ".partial")


def save(written: dict[Path, Path], assignments: list[str], working_folder: Path) -> None:
    """Only adds files, and none to the working folder."""
    moves = [dict([each.split("=", 1)]) for each in assignments]
    repositories = {
        each for path in written for each in path.parents if _REPOSITORY.match(each.name)
    }
    moves += [{"HF_HUB_CACHE": str(each.parent)} for each in repositories]
    found = [pair for move in moves for pair in caches.find_downloads(move, working_folder).items()]
    for path, source in written.items():
        is_finished = not any(part.endswith(_UNFINISHED) for part in path.parts)
        is_download = is_finished and any(_is_in(path, *cache) for cache in found)
        if is_download and not path.is_relative_to(working_folder) and not os.path.lexists(path):
            with contextlib.suppress(OSError):
                _add(source, path)


def _is_in(path: Path, folder: Path, patterns: list[str]) -> bool:
    return folder in path.parents and any(
        fnmatch.fnmatchcase(path.relative_to(folder).parts[0], each) for each in patterns
    )


def _add(source: Path, path: Path) -> None:
    """Another job may be reading the cache, so a file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, path, follow_symlinks=False)
    except OSError:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            shutil.copy2(source, Path(folder, "copy"), follow_symlinks=False)
            Path(folder, "copy").rename(path)
