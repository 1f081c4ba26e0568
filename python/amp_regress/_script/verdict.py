"""The few lines that a check ends with."""

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from amp_regress._core import diagnosis
from amp_regress._observe.source_lines import shown_path
from amp_regress._rerun.settings import Settings
from amp_regress._script.report import Report
from amp_regress._script.sandbox import Changes

_MOST_NAMED = 5


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(diagnosis.printable(_encodable(text)), file=sys.stderr, flush=True)


def show_progress(trial: str) -> None:
    if os.isatty(2):
        say(f"  {trial}")


@dataclass(frozen=True)
class Verdict:
    explanation: diagnosis.Explanation
    report: Report | None
    """The one that the explanation is about."""
    changes: Changes | None
    """What the command would have changed, where it ran on private copies."""
    kept_in: Path | None
    weaknesses: list[str]

    def text(self, suggests_explain: bool, in_detail: bool = False) -> str:
        explanation = self.explanation
        text = f"amp_regress: {explanation.headline}\n{explanation.summary(in_detail)}"
        if lines := self.lines_on_files(in_detail):
            text = "\n".join([text.rstrip("\n"), "", *lines, ""])
        if suggests_explain and not explanation.ok:
            text += "\nAdd --explain for the cause and a verified fix."
        elif suggests_explain and self._trains_in_low_precision:
            text += "\nAdd --explain to compare the loss with fp32's as well."
        return text.rstrip("\n")

    def lines_on_files(self, in_detail: bool) -> list[str]:
        lines = []
        if changes := self.changes:
            written, removed = (
                # The working folder's files first, or a library's cache would fill the line.
                [shown_path(str(each)) for each in sorted(paths, key=_is_elsewhere)]
                for paths in (changes.written, changes.removed)
            )
            if written:
                kept = self.kept_in and f"They are in {shown_path(str(self.kept_in))}."
                rest = kept or "--out DIR keeps them, and --write writes the real files."
                lines.append(f"Written to private copies: {_listed(written, in_detail)}. {rest}")
            if removed:
                lines.append(f"Not deleted: {_listed(removed, in_detail)}.")
            if changes.withheld:
                lines.append(f"Not sent: {_listed(changes.withheld, in_detail)}.")
        return [_encodable(each) for each in (*lines, *self.weaknesses)]

    @property
    def _trains_in_low_precision(self) -> bool:
        if self.report is None or not self.report.is_training:
            return False
        return Settings.unpacked(self.report.written).precision != "fp32"


def _is_elsewhere(path: Path) -> bool:
    return not path.is_relative_to(Path.cwd())


def _listed(names: Sequence[str], in_detail: bool) -> str:
    shown = names if in_detail else names[:_MOST_NAMED]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more, which -v lists" if more else "")


def _encodable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()
