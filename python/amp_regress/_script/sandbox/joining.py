"""What each Python process of a command does as it starts."""

import importlib
import os

from amp_regress._imports import Callback, after_import
from amp_regress._script.sandbox import bytecode, journal

# For each module that may reach a server, the module and the function here that guard it.
_GUARDS = {
    "aiohttp.connector": "http_clients.guard_aiohttp",
    "http.client": "http_clients.guard_http_client",
    "httpx": "http_clients.guard_httpx",
    "httpx2": "http_clients.guard_httpx",
    "pip._vendor.urllib3.connectionpool": "http_clients.guard_urllib3",
    "urllib3.connectionpool": "http_clients.guard_urllib3",
    "hf_xet": "hub.guard_xet",
    "huggingface_hub.constants": "hub.guard_constants",
    "huggingface_hub.hf_api": "hub.guard_api",
    "comet_ml": "trackers.record_use",
    "neptune": "trackers.record_use",
    "swanlab": "trackers.record_use",
    "wandb": "trackers.guard_wandb",
}

_CACHE_VARIABLES = ("HF_DATASETS_CACHE", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")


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
    if "writes" in journal.settings:
        return
    # A rerun may compile edited sources, whose bytecode must not last.
    bytecode.keep_in(journal.settings["bytecode"][0], may_write="rerun" not in journal.settings)
    for name in "huggingface_hub.constants", "torch":
        after_import(name, lambda _: _record_cache_variables())
    for name, guard in _GUARDS.items():
        after_import(name, _loaded_late(guard))


def _record_cache_variables() -> None:
    """The command may have moved its caches since the sandbox was set up."""
    for name in _CACHE_VARIABLES:
        if value := os.environ.get(name):
            journal.record("cache_variable", f"{name}={value}")


def _loaded_late(guard: str) -> Callback:
    file, _, function = guard.partition(".")
    return lambda module: getattr(importlib.import_module(f"{__package__}.{file}"), function)(
        module
    )


def _enter(file: str) -> None:
    import ctypes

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
