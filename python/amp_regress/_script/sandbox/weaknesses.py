"""Words for the gaps in the protection that the journal records."""

# The journal's values for a key take the place of the braces.
_SENTENCES = {
    "no_landlock": (
        "This kernel offers no Landlock, or one from before Linux 5.19, so a program that bypasses "
        "the C library could have changed your files."
    ),
    "old_landlock": (
        "Before Linux 6.2, Landlock cannot keep a program that bypasses the C library from "
        "truncating a file."
    ),
    "not_kept": (
        "No copy could be kept of {} before the command changed it, so later runs did not start "
        "from the same files."
    ),
}

_MOST_NAMED = 3


def describe(records: dict[str, list[str]]) -> list[str]:
    return [
        sentence.format(_some_of(records[key]))
        for key, sentence in _SENTENCES.items()
        if records.get(key)
    ]


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
