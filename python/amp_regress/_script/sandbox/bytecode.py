"""Keeps the bytecode of installed packages in a cache of ours, and writes none for other code.

uv installs packages without bytecode, and a private copy of it would be lost after each run.
PYTHONPYCACHEPREFIX would not do, because Python then ignores the bytecode that is there.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

_STANDARD_LIBRARY = os.__file__.rpartition("/")[0]


def keep_in(cache: str, *, may_write: bool) -> None:
    get_data, set_data = SourceFileLoader.get_data, SourceFileLoader.set_data

    def get_cached_data(self: SourceFileLoader, path: str) -> bytes:
        if _is_installed_bytecode(path):
            try:
                return get_data(self, cache + path)
            except OSError:
                pass
        return get_data(self, path)

    def set_cached_data(self: SourceFileLoader, path: str, data: bytes, **options: int) -> None:
        if may_write and _is_installed_bytecode(path):
            set_data(self, cache + path, data, **options)
        elif not str(path).endswith(".pyc"):
            set_data(self, path, data, **options)

    if sys.pycache_prefix is None:
        SourceFileLoader.get_data = get_cached_data  # type: ignore[assignment, method-assign]
        SourceFileLoader.set_data = set_cached_data  # type: ignore[assignment, method-assign]


def _is_installed_bytecode(path: object) -> bool:
    return (
        isinstance(path, str)
        and path.startswith("/")
        and path.endswith(".pyc")
        and "/../" not in path
        and ("-packages/" in path or path.startswith(_STANDARD_LIBRARY))
    )
