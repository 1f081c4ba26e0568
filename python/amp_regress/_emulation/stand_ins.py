"""Remembers where the emulation has sent this process down another path than a GPU would."""

from amp_regress._compiled import notes

_used: dict[str, None] = {}


def note(sentence: str) -> None:
    _used[sentence] = None


def used() -> list[str]:
    """A sentence for each stand-in that has changed what this process ran."""
    return [*_used, *notes.not_checked()]
