"""The settings and the journal of a sandbox, which the library reads and writes too.

Each record is a key, a space and a value, and ends in a null character. Every Python process of a
command imports this module, so it does without pathlib.
"""

import os

SETTINGS_VARIABLE = "AMP_REGRESS_SANDBOX"


def encode(records: list[tuple[str, str]]) -> bytes:
    return os.fsencode("".join(f"{key} {value}\0" for key, value in records))


def read(path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Returns the distinct values of each key, in order. A missing file has none."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            text = os.fsdecode(file.read())
    except FileNotFoundError:
        return {}
    values: dict[str, list[str]] = {}
    for entry in dict.fromkeys(text.split("\0")[:-1]):
        key, _, value = entry.partition(" ")
        values.setdefault(key, []).append(value)
    return values


# Those of the sandbox that this process has joined.
settings: dict[str, list[str]] = {}
_withheld: set[str] = set()


def withhold(what: str) -> None:
    """Records an upload that this process did not make, or a tracker that it did not reach."""
    if what not in _withheld:
        _withheld.add(what)
        record("withheld", what)


def record(key: str, value: str) -> None:
    with open(f"{settings['scratch'][0]}/journal", "ab", buffering=0) as file:  # noqa: PTH123
        file.write(encode([(key, value)]))
