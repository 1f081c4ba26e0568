"""Words for what a sandbox's journal holds: the gaps in the protection, and what was withheld."""

import re
from pathlib import Path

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
    "static": (
        "The command ran {}, which bypasses the C library. Such a program can neither read nor "
        "write the private copies, and its connections are not guarded."
    ),
    "raw_calls": (
        "The kernel took no seccomp filter for {}, so some of its file operations may have been "
        "refused."
    ),
    "stale_reader": (
        "A process could not be told that another one had written a large file, so it may have "
        "gone on reading the old contents."
    ),
    "no_locks": (
        "The file system of the private copies has no locks, so processes that wrote one file at "
        "the same moment may have had a copy each. Set TMPDIR to a local disk."
    ),
    "no_room": "There was no room for a private copy of {}. Set TMPDIR to a larger disk.",
    "other_names": (
        "The command changed {}, which has hard links. Under those other names, later runs saw the "
        "change."
    ),
    "not_kept": (
        "No copy could be kept of {} before the command changed it, so later runs did not start "
        "from the same files."
    ),
    "unseen_writer": (
        "The command ran {}, which bypasses the C library, so later runs saw any files that it "
        "changed."
    ),
    "unguarded": (
        "The command connected to {} without an HTTP client that amp_regress guards, so whatever "
        "it sent there did arrive."
    ),
}

_MOST_NAMED = 3


def describe(records: dict[str, list[str]], scratch: Path, *, writes: bool) -> list[str]:
    gaps = records | {"unguarded": _unguarded(records.get("connection", []), scratch)}
    if writes:
        # wandb's service is a Go program, which writes only its own logs.
        programs = gaps.pop("static", [])
        gaps["unseen_writer"] = [each for each in programs if not each.endswith("/wandb-core")]
    return [
        sentence.format(_some_of(gaps[key]))
        for key, sentence in _SENTENCES.items()
        if gaps.get(key)
    ]


def withheld(records: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(map(_without_secrets, records.get("withheld", []))))


def _without_secrets(text: str) -> str:
    if not (
        match := re.fullmatch(
            r"([A-Z]+ (?:\w+://)?)(?:[^/?#]*@)?([^/?#]*)([^?#]*).*", text, re.DOTALL
        )
    ):
        return text
    # A webhook has its key in the path: a long name with a digit, or with letters of both cases.
    key = r"(?<=/)(?=[^/]*\d|[^/]*[a-z][^/]*[A-Z])[^/]{20,}"
    return match[1] + match[2] + re.sub(key, "...", match[3])


def _unguarded(connections: list[str], scratch: Path) -> list[str]:
    addresses = []
    for connection in connections:
        host, port, note, caller = connection.split(" ", 3)
        is_own = (scratch / "sockets" / note).is_symlink()
        # Port 53 is for looking up names, and hf_xet is left only its downloads.
        if not is_own and port != "53" and "/hf_xet/" not in caller:
            addresses.append(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return list(dict.fromkeys(addresses))


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
