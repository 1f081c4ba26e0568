"""The patches that an output folder gets. Nothing here applies one."""

import contextlib
import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from amp_regress._core import checks
from amp_regress._core.diagnosis import Fix
from amp_regress._observe.source_lines import shown_path

PATCH_FILES = ("fix.patch", "upstream.patch")


def write_patches(folder: Path, fixes: Sequence[Fix], upstream: Fix | None) -> None:
    first = next((each.patch for each in fixes if each.patch), "")
    texts = first, upstream.patch if upstream else ""
    for name, text in zip(PATCH_FILES, texts, strict=True):
        if text:
            checks.write_file(str(folder / name), text)


def how_to_apply(folder: Path, fixes: Sequence[Fix]) -> str:
    """git has to be told of a file outside the working folder."""
    fix = next(each for each in fixes if each.patch)
    if re.search(r"(?m)^\+\+\+ .*\.ipynb(#|\\043)cell-", fix.patch):
        return "edit the cell by hand, since the notebook is not laid out as Jupyter saves it"
    options = ["--unsafe-paths"] * bool(re.search(r'(?m)^\+\+\+ "?b/\.\./', fix.patch))
    file = shown_path(str(folder / PATCH_FILES[0]))
    text = shlex.join(["git", "apply", *options, *["--"] * file.startswith("-"), file])
    return f"{text}\nIt was verified with the command: {fix.command}" if fix.command else text


def remove_earlier_patches(folder: Path) -> None:
    """Lest one pass for the next answer's. A file of that name may also be the user's own work, so
    only what the earlier explain.json holds is removed.
    """
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        earlier = json.loads((folder / "explain.json").read_bytes())
        ours = {each["patch"] for each in (*earlier["fixes"], earlier["upstream"]) if each}
        for file in (folder / name for name in PATCH_FILES):
            if file.is_file() and file.read_bytes().decode() in ours:
                file.unlink()
