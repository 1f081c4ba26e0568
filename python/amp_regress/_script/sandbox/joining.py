"""What each Python process of a command does as it starts."""

import os

from amp_regress._script.sandbox import journal


def join() -> None:
    """Guards this process's network clients as they get imported. Does nothing outside a sandbox.

    A process that has the library, but got its sandbox's variables only after it started, enters
    the sandbox here.
    """
    file, _, entered_by = os.environ.get(journal.SETTINGS_VARIABLE, "").partition("\n")
    if not file:
        return
    if entered_by != str(os.getpid()):
        _enter(file)
    if journal.settings:
        return
    journal.settings.update(journal.read(file))


def _enter(file: str) -> None:
    import ctypes
    import importlib

    try:
        enter = ctypes.CDLL(None).amp_regress_enter_sandbox
    except AttributeError:
        raise RuntimeError(
            "amp_regress cannot protect your files in this process, because the library that "
            f"LD_PRELOAD names was not loaded: {os.environ.get('LD_PRELOAD', '')!r}"
        ) from None
    if error := enter(os.fsencode(file)):
        raise OSError(error, f"cannot enter the sandbox: {os.strerror(error)}", file)
    os.environ[journal.SETTINGS_VARIABLE] = f"{file}\n{os.getpid()}"
    # The import system remembers listings of the real folders.
    importlib.invalidate_caches()
