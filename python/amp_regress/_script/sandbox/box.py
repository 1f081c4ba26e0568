"""A sandbox as the process that starts a command sees it."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from amp_regress import _installation
from amp_regress._script.sandbox import caches, downloads, journal, trackers, wording
from amp_regress._script.sandbox.tree import SHARED_MEMORY, Trees

LIBRARY = "libamp_regress_sandbox.so"

# The library leaves such names out of the listings that a command gets.
_PREFIX = "amp_regress-check-"

# A checkpoint of a model with a few billion parameters, and of its optimiser, fits in this.
_ENOUGH_ROOM = 50 << 30


def preload() -> dict[str, str]:
    """Returns the variable that loads the library, which does nothing outside a sandbox."""
    path = str(_installation.built_file(LIBRARY).resolve())
    if re.search(r"[ :]", path):
        raise ValueError(f"LD_PRELOAD needs a path without spaces or colons, but got {path}")
    # The user's libraries stay in front, because sanitizers insist on that.
    preloads = re.findall(r"[^ :]+", os.environ.get("LD_PRELOAD", ""))
    return {"LD_PRELOAD": ":".join(dict.fromkeys([*preloads, path]))}


def check_folder() -> Path:
    """Makes a folder for a check's sandboxes, on a disk with room for checkpoints if one has it."""
    places = [Path(tempfile.gettempdir()), Path("/var/tmp"), caches.user_cache()]
    usable = [place for place in places if os.access(place, os.W_OK | os.X_OK)]
    best = max(
        usable,
        key=lambda place: (_is_on_disk(place), min(shutil.disk_usage(place).free, _ENOUGH_ROOM)),
    )
    return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=best)).resolve()


@dataclass(frozen=True)
class Changes:
    """What a command would have done. The paths are absolute."""

    written: list[Path]
    removed: list[Path]
    withheld: list[str]


@dataclass(frozen=True)
class Sandbox:
    """The private files of one run of a command, which all its processes share.

    Attributes:
        folder: Holds the copies. It is made on demand.
        shared: The check's own folder, where files and Unix sockets are real.
        writes: Lets changes and requests reach the real world, and keeps each file as it was found.
        start_from: A `writes` sandbox that has ended. This one sees the files that it found.
        is_rerun: Refuses connections other than downloads, and says nothing.
    """

    folder: Path
    shared: Path
    writes: bool = False
    start_from: "Sandbox | None" = None
    is_rerun: bool = False

    def environment(self) -> dict[str, str]:
        """A command that starts with these variables added is inside the sandbox."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("a") as lock:
            # The library reports a file system without locks.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._settings_file.exists():
                self._set_up()
        variables = {**preload(), journal.SETTINGS_VARIABLE: str(self._settings_file)}
        if self.is_rerun:
            # Reruns that go on side by side would lock each other out of the same real file.
            variables["HDF5_USE_FILE_LOCKING"] = "FALSE"
        return variables if self.writes else variables | trackers.SWITCHES

    def changes(self) -> Changes:
        """What was kept from the real world, which with `writes` is nothing."""
        if self.writes or not self._settings_file.exists():
            return Changes([], [], [])
        trees, records = self._trees(), self._records()
        removed = trees.removed([Path(each) for each in records.get("removed", [])])
        return Changes(list(trees.written()), removed, wording.withheld(records))

    def keep(self, out: Path) -> None:
        """Puts the written files under `out`, once the command has ended.

        Those from outside the working folder go under `elsewhere`, with their whole path.
        """
        if self.writes or not self._settings_file.exists():
            return
        trees = self._trees()
        working_folder = Path(self._settings()["working_folder"][0])
        if working_folder.is_relative_to(out.resolve()):
            # There the copies could replace the very files that they spared.
            out = out / "written"
        for path, source in trees.written().items():
            if path.is_relative_to(working_folder):
                target = out / path.relative_to(working_folder)
            else:
                target = out / "elsewhere" / path.relative_to("/")
            _clear_way(out, target)
            # A hard link costs as little as a move. A file that was only renamed is the user's own.
            if source.is_relative_to(trees.scratch):
                with contextlib.suppress(OSError):
                    os.link(source, target, follow_symlinks=False)
            if not os.path.lexists(target):
                shutil.copy2(source, target, follow_symlinks=False)

    def save_downloads(self) -> None:
        """Once the command has ended, lets later runs find what it put in caches of its choice."""
        if not self.writes and self._settings_file.exists():
            assignments = self._records().get("cache_variable", [])
            working_folder = Path(self._settings()["working_folder"][0])
            downloads.save(self._trees().written(), assignments, working_folder)

    def weaknesses(self) -> list[str]:
        """Sentences for the verdict about where the protection was not full."""
        return wording.describe(self._records(), self._scratch, writes=self.writes)

    def remove(self) -> None:
        settings = self._settings()
        for folder in [*settings.get("memory", []), str(self.folder)]:
            _remove_tree(Path(folder))
        caches.release(self.folder, [Path(each) for each in settings.get("made", [])])

    @property
    def _settings_file(self) -> Path:
        return self.folder.resolve() / "settings"

    @property
    def _scratch(self) -> Path:
        return self.folder.resolve() / "scratch"

    def _settings(self) -> dict[str, list[str]]:
        return journal.read(self._settings_file)

    def _records(self) -> dict[str, list[str]]:
        return journal.read(self._scratch / "journal")

    def _trees(self) -> Trees:
        settings = self._settings()
        temporary = [Path(each) for each in settings["temporary"]]
        earlier = [Path(each) for each in settings.get("earlier", [])]
        return Trees(self._scratch, Path(settings["memory"][0]), temporary, earlier)

    def _set_up(self) -> None:
        if "\n" in str(self._settings_file):
            raise ValueError(f"a sandbox needs a path without line breaks, but got {self.folder!r}")
        self.shared.mkdir(parents=True, exist_ok=True)
        try:
            memory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=SHARED_MEMORY)).resolve()
        except OSError:
            memory = self._scratch / "memory"
        for name in "files", "identities", "sockets":
            (self._scratch / name).mkdir(parents=True, exist_ok=True)
        (memory / "files").mkdir(parents=True)
        temporary = [tempfile.gettempdir(), "/tmp", "/var/tmp", str(SHARED_MEMORY)]
        records = [
            ("scratch", str(self._scratch)),
            ("memory", str(memory)),
            ("shared", str(self.shared.resolve())),
            ("working_folder", str(Path.cwd())),
            ("bytecode", str(caches.user_cache() / "amp_regress/bytecode")),
            *(("temporary", os.path.realpath(folder)) for folder in temporary),
            *([("writes", "")] if self.writes else []),
            *([("rerun", "")] if self.is_rerun else []),
            *self._take_over(memory),
            *self._open_caches(),
        ]
        self._settings_file.write_bytes(journal.encode(records))

    def _take_over(self, memory: Path) -> list[tuple[str, str]]:
        """The trees of a `writes` sandbox are only folders and links, and quick to copy."""
        if self.start_from is None:
            return []
        if not self.start_from.writes:
            raise ValueError("start_from needs a sandbox with writes=True")
        earlier = self.start_from._trees()  # noqa: SLF001
        pairs = {earlier.scratch: self._scratch, earlier.memory: memory}
        for theirs, ours in pairs.items():
            if (theirs / "root").is_dir() and not (theirs / "root").is_symlink():
                shutil.copytree(theirs / "root", ours / "root", symlinks=True)
        return [("earlier", str(folder)) for folder in pairs]

    def _open_caches(self) -> list[tuple[str, str]]:
        records = []
        for folder, patterns, is_common in caches.find(Path.cwd()):
            if is_common and not self.is_rerun:
                records += [("made", str(each)) for each in caches.make(folder)]
            if caches.hold(self.folder, folder):
                records += [("cache", str(folder)), *(("pattern", each) for each in patterns)]
        return records


def _is_on_disk(folder: Path) -> bool:
    device = folder.stat().st_dev
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    return not any(
        fields[2].decode() == f"{os.major(device)}:{os.minor(device)}"
        and fields[fields.index(b"-") + 1] in (b"tmpfs", b"ramfs")
        for fields in mounts
    )


def _clear_way(out: Path, target: Path) -> None:
    """A link that an earlier check kept in `out` may point at the user's files."""
    for each in [*reversed(target.parents), target]:
        if out in each.parents and (each.is_symlink() or each.is_file()):
            each.unlink()
    target.parent.mkdir(parents=True, exist_ok=True)


def _remove_tree(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # The command may have taken the permissions from a folder of its own.
    for parent, names, _ in os.walk(folder):
        for each in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not each.is_symlink():
                    each.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
