"""What `explain` says on standard error while it works."""

import sys
import time
from collections.abc import Callable

from amp_regress._core import diagnosis

# An answer that comes sooner needs no preview.
_SECONDS_OF_SILENCE = 2


class Progress:
    """With `wanted=None`, trials are named on a terminal, and what is found out anywhere."""

    def __init__(self, wanted: bool | Callable[[str], object] | None = False) -> None:
        self._wanted = wanted
        self._names_trials = wanted is True or (wanted is None and _is_on_terminal())
        self._speaks_from = time.monotonic() + (0 if self._names_trials else _SECONDS_OF_SILENCE)
        self._unsaid: list[str] = []

    def on_trial(self, trial: str) -> None:
        self._say_what_is_known()
        if callable(self._wanted):
            self._wanted(trial)
        elif self._names_trials:
            print(trial, file=sys.stderr)

    def on_known(self, so_far: diagnosis.Explanation) -> None:
        if self._wanted in (None, True) and (news := news_in(so_far)):
            self._unsaid.append(f"amp_regress: {news}")
            self._say_what_is_known()

    def _say_what_is_known(self) -> None:
        while self._unsaid and time.monotonic() >= self._speaks_from:
            print(self._unsaid.pop(0), file=sys.stderr)


def news_in(so_far: diagnosis.Explanation) -> str | None:
    """The latest of the place, the cause and the fixes."""
    if so_far.fixes:
        return f"a fix is verified. {so_far.fixes[-1].change}."
    if so_far.cause != "none":
        return f"the cause is {so_far.cause}. {so_far.reason} Looking for a fix."
    if so_far.first_fault is not None:
        return so_far.first_fault.summary().partition("\n")[0]
    return str(so_far.findings[0]).partition("\n")[0] if so_far.findings else None


def _is_on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
