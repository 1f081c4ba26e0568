"""Stands in for the flash_attn package, which exists only as CUDA kernels.

It counts as installed while a GPU that can run it is emulated: to `import`, and to libraries that
look for its version.
"""

import contextlib
import importlib
import importlib.metadata
import sys
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from amp_regress._emulation import stand_ins
from amp_regress._emulation.thread import emulated_gpu, is_emulating, patches

VERSION = "2.8.3"
"""The release whose interface and arithmetic this follows."""

# Each of its modules, and which of ours has the names.
_MODULES = {
    "flash_attn": "attention",
    "flash_attn.bert_padding": "padding",
    "flash_attn.flash_attn_interface": "attention",
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.rotary": "rotary",
}


def _is_installed() -> bool:
    return is_emulating() and emulated_gpu().capability >= (8, 0)


def _note_use() -> None:
    is_missing = PathFinder.find_spec("flash_attn") is None
    stand_ins.note(
        f"The flash_attn that was imported is amp_regress's stand-in for version {VERSION}"
        + (", and the real package is not installed." if is_missing else ".")
    )


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {VERSION}\n",
            "top_level.txt": "flash_attn\n",
        }.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path  # type: ignore[no-any-return]


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        # A real flash_attn that was imported earlier keeps its own submodules.
        if name not in _MODULES or path or not _is_installed():
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__version__"] = VERSION
        _note_use()
        if (source := _MODULES[module.__name__]) is not None:
            ours = importlib.import_module(f"{__name__}.{source}")
            vars(module).update({name: getattr(ours, name) for name in ours.__all__})

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        name = getattr(context, "name", None) or "flash_attn"
        return (
            [_Distribution()] if name.replace("-", "_") == "flash_attn" and _is_installed() else []
        )


def _tell_transformers() -> None:
    """It lists the installed packages once, and remembers its answers."""
    if (utilities := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    packages = getattr(utilities, "PACKAGE_DISTRIBUTION_MAPPING", {})
    packages.setdefault("flash_attn", ["flash_attn"])  # It also checks that the module is there.
    for name, function in list(vars(utilities).items()):
        if name.startswith(("is_flash_attn", "is_torch_cuda_available")):
            getattr(function, "cache_clear", bool)()


@contextlib.contextmanager
def _importable() -> Iterator[None]:
    importer = _Importer()
    sys.meta_path.insert(0, importer)
    _tell_transformers()
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        for name in _MODULES:
            if getattr(sys.modules.get(name), "__loader__", None) is importer:
                del sys.modules[name]
        _tell_transformers()


patches.meanwhile(_importable)
