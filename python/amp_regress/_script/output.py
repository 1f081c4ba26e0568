"""The only files that a check writes for the user: those of `--out` and of `--record`."""

import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from amp_regress._checks.patch_files import remove_earlier_patches, write_patches
from amp_regress._core import checks
from amp_regress._script.mailbox import Mailbox
from amp_regress._script.options import BadCall
from amp_regress._script.sandbox import Changes, Sandbox
from amp_regress._script.verdict import Verdict

_FILES = ("explain.json", "report.html")


def prepare(folders: Iterable[Path]) -> None:
    """Before the run, so that a bad folder costs no time, and no old verdict passes for a new."""
    try:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise BadCall(f"--out {folder}: this folder is not writable")
            remove_earlier_patches(folder)
            for name in _FILES:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise BadCall(f"--out {error.filename}: {error.strerror}") from None


def private_files(
    box: Sandbox | None, out: Path | None
) -> tuple[Changes | None, Path | None, list[str]]:
    """What the command changed, where that is kept, and how it was less well protected."""
    if box is None or box.writes:
        return None, None, box.weaknesses() if box else []
    changes, weaknesses = box.changes(), box.weaknesses()
    if out is None or not changes.written:
        return changes, None, weaknesses
    try:
        box.keep(kept_in := _free_name(out / "written"))
    except OSError as error:
        return changes, None, [*weaknesses, f"The private copies could not be kept: {error}."]
    return changes, kept_in, weaknesses


def write(folder: Path, verdict: Verdict) -> None:
    changes = verdict.changes
    document = json.loads(verdict.explanation.json())
    document["private"] = changes and {
        "written": list(map(str, changes.written)),
        "removed": list(map(str, changes.removed)),
        "withheld": changes.withheld,
        "kept_in": verdict.kept_in and str(verdict.kept_in),
        "weaknesses": verdict.weaknesses,
    }
    page = verdict.explanation.page_html(verdict.lines_on_files(False))
    texts = json.dumps(document, indent=1) + "\n", page
    try:
        for name, text in zip(_FILES, texts, strict=True):
            checks.write_file(str(folder / name), text)
        write_patches(folder, verdict.explanation.fixes, verdict.explanation.upstream)
    except ValueError as error:
        raise BadCall(f"--out: {error}") from None


def publish_recordings(mailbox: Mailbox, folder: Path | None) -> None:
    """A process that writes to private copies leaves them in the mailbox."""
    try:
        for recording in (mailbox.folder / "recordings").glob("step_*") if folder else ():
            assert folder is not None
            folder.mkdir(parents=True, exist_ok=True)
            partial = shutil.move(recording, folder / f".amp_regress-{uuid.uuid4().hex}.partial")
            Path(partial).rename(_free_name(folder / recording.name))
    except OSError as error:
        raise BadCall(f"--record {folder}: {error.strerror}") from None


def _free_name(path: Path) -> Path:
    """What an earlier check has kept may be the only copy."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))
