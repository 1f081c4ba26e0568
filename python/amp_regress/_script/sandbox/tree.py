"""Reads the trees of copies that the library makes. harness/sandbox/copies.h describes them."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
OPENMP_MARK = "__KMP_REGISTERED_LIB_"
"""LLVM's OpenMP makes such a file in each process, and removes a stale one with its number."""

_PLACEHOLDER_MARK = "/.//././/."
_UNLISTED_MARK = ".amp_regress_unlisted"


@dataclass(frozen=True)
class Trees:
    scratch: Path
    memory: Path
    temporary_folders: list[Path]
    # Where the sandbox that this one starts from keeps the files that it found.
    earlier: list[Path]

    def written(self) -> dict[Path, Path]:
        """Maps each file that the command left other than it found it to what holds its data."""
        tops = {Path("/"): self.scratch / "root", SHARED_MEMORY: self.memory / "root"}
        return dict(sorted(pair for top in tops.items() for pair in self._written_in(*top)))

    def removed(self, candidates: list[Path]) -> list[Path]:
        """Those that are still gone. A folder stands for all that it held."""
        theirs = (x for x in candidates if not x.name.startswith(OPENMP_MARK))
        gone = {
            path
            for path in theirs
            if "__pycache__" not in path.parts and not os.path.lexists(self._slot_of(path))
        }
        return sorted(path for path in gone if gone.isdisjoint(path.parents))

    def _slot_of(self, path: Path) -> Path:
        if path.is_relative_to(SHARED_MEMORY):
            return self.memory / "root" / path.relative_to(SHARED_MEMORY)
        return self.scratch / "root" / path.relative_to("/")

    def _written_in(self, path: Path, slot: Path) -> Iterator[tuple[Path, Path]]:
        try:
            status = slot.lstat()
            # Path.readlink would tidy the mark away.
            target = os.readlink(slot) if stat.S_ISLNK(status.st_mode) else ""  # noqa: PTH115
            names = [each.name for each in slot.iterdir()] if stat.S_ISDIR(status.st_mode) else []
        except OSError:
            return
        if target == f"{_PLACEHOLDER_MARK}{path}" or self._is_temporary(path, status):
            return
        for name in set(names) - {"__pycache__", _UNLISTED_MARK}:
            yield from self._written_in(path / name, slot / name)
        if target.startswith(_PLACEHOLDER_MARK):
            origin = Path(target.removeprefix(_PLACEHOLDER_MARK))
            is_kept = any(map(origin.is_relative_to, self.earlier))
            if origin.is_file() and ((copy := self._copy_of(origin)) or not is_kept):
                yield path, copy or origin
        elif (target or stat.S_ISREG(status.st_mode)) and not _is_as_found(path, slot):
            yield path, slot

    def _copy_of(self, origin: Path) -> Path | None:
        status = origin.stat()
        name = "-".join(
            map(str, [status.st_dev, status.st_ino, *divmod(status.st_mtime_ns, 10**9)])
        )
        copies = (top / "files" / name for top in (self.scratch, self.memory))
        return next(filter(Path.exists, copies), None)

    def _is_temporary(self, path: Path, status: os.stat_result) -> bool:
        """mkstemp, mkdtemp and the makers of shared memory give only the owner access."""
        is_temporary = path.parent in self.temporary_folders and not status.st_mode & 0o077
        # safetensors gives its temporary file the final name, and leaves it that way.
        return is_temporary and path.suffix != ".safetensors" and not os.path.lexists(path)


def _is_as_found(path: Path, slot: Path) -> bool:
    """A small file is copied as soon as it is opened for writing, and keeps its time until then."""
    try:
        if slot.is_symlink():
            return slot.readlink() == path.readlink()
        found, left = path.lstat(), slot.lstat()
    except OSError:
        return False
    return all(
        getattr(found, field) == getattr(left, field)
        for field in ("st_mode", "st_size", "st_mtime_ns")
    )
