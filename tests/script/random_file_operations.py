"""Seeded file operations in the working directory, for comparing the sandbox with the kernel."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import shutil
import stat
import zlib
from pathlib import Path

NAMES = "abc"
# The sandbox copies a file of this size only when it is written.
LARGE = (1 << 20) + 1


def plant_tree(folder, rng, large_share, depth=0):
    folder.mkdir()
    for name in NAMES:
        kind = rng.choice(["folder"] * (4 - depth) + ["file", "file", "link", "absent"])
        if kind == "folder" and depth < 3:
            plant_tree(folder / name, rng, large_share, depth + 1)
        elif kind == "file":
            (folder / name).write_text(f"original {rng.random()}")
            if rng.random() < large_share:
                os.truncate(folder / name, LARGE)
        elif kind == "link":
            (folder / name).symlink_to(random_path(rng))


def random_path(rng):
    return "/".join(rng.choices(NAMES, k=rng.choice([1, 1, 2, 2, 2, 3, 3, 4])))


def describe(status):
    return [stat.filemode(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size]


def snapshot(folder, *, with_times=False):
    entries = {}
    for entry in os.scandir(folder):
        status = entry.stat(follow_symlinks=False)
        if entry.is_symlink():
            contents = str(Path(entry).readlink())
        elif entry.is_dir():
            contents = snapshot(entry, with_times=with_times)
        else:
            contents = zlib.crc32(Path(entry).read_bytes())
        # Any change to an entry or its attributes moves its ctime.
        entries[entry.name] = [describe(status), contents, with_times and status.st_ctime_ns]
    return entries


def write(path, flags, text, folder=None):
    with os.fdopen(os.open(path, flags, 0o644, dir_fd=folder), "wb") as file:
        file.write(text.encode())


def write_by_mmap(path):
    with Path(path).open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = ord("!")


def write_after_renaming(path, new_path):
    with Path(path).open("r+b", buffering=0) as file:
        start = file.read(3)
        Path(path).rename(new_path)
        file.write(start)
        return file.tell()


def write_beside_mapping(path, text):
    with Path(path).open("r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as memory:
        fcntl.flock(file, fcntl.LOCK_SH)
        write(path, os.O_WRONLY, text)
        return [memory[:9].hex(), file.read(9).hex()]


def rename_by_system_call(path, new_path):
    libc, sys_rename = ctypes.CDLL(None, use_errno=True), 82
    return libc.syscall(sys_rename, path.encode(), new_path.encode()) and ctypes.get_errno()


def with_descriptor(path, use):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return use(descriptor)
    finally:
        os.close(descriptor)


def inside(path, use):
    top = Path.cwd()
    os.chdir(path)
    try:
        return [use(), os.path.relpath(Path.cwd(), top)]
    finally:
        os.chdir(top)


def set_time(path):
    os.utime(path, (5, 7))
    return Path(path).stat().st_mtime


def operations(p, q, name):
    new = os.O_WRONLY | os.O_CREAT
    return {
        "overwrite": lambda: write(p, new | os.O_TRUNC, q),
        "append": lambda: write(p, new | os.O_APPEND, q),
        "create": lambda: write(p, new | os.O_EXCL, q),
        "update": lambda: write(p, os.O_RDWR | os.O_NOFOLLOW, q),
        "mmap": lambda: write_by_mmap(p),
        "write after renaming": lambda: write_after_renaming(p, q),
        "write beside a mapping": lambda: write_beside_mapping(p, q),
        "rename by system call": lambda: rename_by_system_call(p, q),
        "truncate": lambda: os.truncate(p, len(q) - 1),
        "read": lambda: zlib.crc32(Path(p).read_bytes()),
        "read above": lambda: zlib.crc32(Path(p, "..", name).read_bytes()),
        "mkdir": lambda: Path(p).mkdir(),
        "makedirs": lambda: Path(p).mkdir(parents=True, exist_ok=True),
        "rmdir": lambda: Path(p).rmdir(),
        "rmtree": lambda: shutil.rmtree(f"{p}/{name}"),
        "unlink": lambda: Path(p).unlink(),
        "rename": lambda: str(Path(p).rename(q)),
        "symlink": lambda: Path(p).symlink_to(q),
        "link": lambda: os.link(p, q),
        "readlink": lambda: str(Path(p).readlink()),
        "chmod": lambda: Path(p).chmod(0o750),
        "fchmod": lambda: with_descriptor(p, lambda file: os.fchmod(file, 0o705)),
        "utime": lambda: set_time(p),
        "stat": lambda: describe(Path(p).stat()),
        "lstat": lambda: describe(Path(p).lstat()),
        "slash": lambda: describe(os.lstat(p + "/")),
        "access": lambda: os.access(p, os.R_OK),
        "list": lambda: sorted((e.name, e.is_dir(), e.is_symlink()) for e in os.scandir(p)),
        "openat": lambda: with_descriptor(p, lambda at: write(name, new, q, at)),
        "renameat": lambda: with_descriptor(p, lambda at: os.rename(name, q, src_dir_fd=at)),
        "unlinkat": lambda: with_descriptor(
            p, lambda at: [os.unlink(name, dir_fd=at), sorted(e.name for e in os.scandir(at))]
        ),
        "chdir": lambda: inside(p, lambda: write(name, new, q)),
        "move the working directory": lambda: inside(
            p, lambda: Path.cwd().rename(Path.cwd().with_name(name)).name
        ),
    }


def run_operations(seed, count):
    """Returns the result of each operation, and then the tree that they leave."""
    rng = random.Random(seed)
    results = []
    for _ in range(count):
        p, q, name = random_path(rng), random_path(rng), rng.choice(NAMES)
        label, operation = rng.choice(list(operations(p, q, name).items()))
        try:
            result = operation()
        except (OSError, ValueError) as error:
            result = errno.errorcode.get(getattr(error, "errno", None), type(error).__name__)
        results.append([label, p, q, name, result])
    return [*results, snapshot(".")]
