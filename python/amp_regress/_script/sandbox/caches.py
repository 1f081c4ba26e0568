"""The download and compiler caches, which a command really writes, so that they last."""

import contextlib
import fcntl
import fnmatch
import getpass
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Kind:
    """A cache is in the first of its `places` whose variables are set. The last is its default.

    A variable may name a folder that also holds the user's own files, such as /data. There, only
    the entries that match `patterns` belong to the cache.
    """

    places: str
    patterns: str = ""
    # Landlock can allow only a folder that exists, so the common ones are made beforehand.
    is_common: bool = False


def _hugging_face(name: str) -> str:
    return f"$HF_HOME/{name} $XDG_CACHE_HOME/huggingface/{name}"


_DOWNLOADS = (
    _Kind(
        f"$HF_HUB_CACHE $HUGGINGFACE_HUB_CACHE {_hugging_face('hub')}",
        "models--* datasets--* spaces--* kernels--* blobs .locks CACHEDIR.TAG version*.txt",
        is_common=True,
    ),
    _Kind(
        f"$HF_DATASETS_CACHE {_hugging_face('datasets')}",
        "*___* _*.lock downloads arrow csv json parquet text generator imagefolder audiofolder",
        is_common=True,
    ),
    _Kind(f"$HF_XET_CACHE {_hugging_face('xet')}", "http*_* logs", is_common=True),
    _Kind(f"$HF_MODULES_CACHE {_hugging_face('modules')}", "*_modules __init__.py", is_common=True),
    _Kind(f"$HF_ASSETS_CACHE {_hugging_face('assets')}"),
    _Kind(
        "$TORCH_HOME/hub $XDG_CACHE_HOME/torch/hub",
        "checkpoints trusted_list *_*_main *_*_master *_*_v[0-9]*",
        is_common=True,
    ),
)

_OTHERS = (
    _Kind("$PYTORCH_KERNEL_CACHE_PATH $XDG_CACHE_HOME/torch/kernels", "*_arch*_nvrtc*"),
    _Kind("$TORCH_EXTENSIONS_DIR $XDG_CACHE_HOME/torch_extensions", is_common=True),
    _Kind(
        "$TORCHINDUCTOR_CACHE_DIR $TMPDIR/torchinductor_$USER",
        "[a-z2-7][a-z2-7] aotautograd cache fxgraph locks precompiled_headers triton",
        is_common=True,
    ),
    _Kind(
        "$TRITON_CACHE_DIR $TRITON_HOME/.triton/cache $HOME/.triton/cache",
        "[A-Z2-7]" * 52,
        is_common=True,
    ),
    _Kind("$CUDA_CACHE_PATH $HOME/.nv/ComputeCache", "[0-9a-f] index"),
    _Kind("$PIP_CACHE_DIR $XDG_CACHE_HOME/pip", "http http-v2 wheels selfcheck", is_common=True),
    _Kind("$UV_CACHE_DIR $XDG_CACHE_HOME/uv", "*-v[0-9]* .lock .tmp* CACHEDIR.TAG", is_common=True),
    _Kind("$CCACHE_DIR $XDG_CACHE_HOME/ccache", "[0-9a-f] tmp"),
    _Kind("$MPLCONFIGDIR $XDG_CACHE_HOME/matplotlib", "fontlist-* tex.cache", is_common=True),
    _Kind("$XDG_CACHE_HOME/fontconfig"),
    _Kind("$XDG_CACHE_HOME/whisper"),
    _Kind("$HOME/.cache/clip"),
    _Kind("$HOME/.cache/flashinfer"),
    _Kind("$HOME/.cache/kagglehub"),
    _Kind("$XDG_CACHE_HOME/amp_regress", is_common=True),
)

# The descriptors by which this process tells other checks that a sandbox uses a cache's folder.
_held: dict[Path, list[int]] = {}


def user_cache() -> Path:
    return Path(os.path.realpath(_variables()["XDG_CACHE_HOME"]))


def find(working_folder: Path) -> Iterator[tuple[Path, list[str], bool]]:
    """Yields each cache's folder, the patterns of its entries, and whether to make it."""
    return _find(_DOWNLOADS + _OTHERS, _variables(), working_folder)


def find_downloads(variables: Mapping[str, str], working_folder: Path) -> dict[Path, list[str]]:
    """The patterns of each cache of downloads, as they would be with these variables set."""
    found = _find(_DOWNLOADS, {**_variables(), **variables}, working_folder)
    return {folder: patterns for folder, patterns, _ in found}


def _find(
    kinds: tuple[_Kind, ...], variables: dict[str, str], working_folder: Path
) -> Iterator[tuple[Path, list[str], bool]]:
    for kind in kinds:
        places = kind.places.split()
        place = next(
            each for each in places if all(map(variables.get, re.findall(r"\$(\w+)", each)))
        )
        text = re.sub(r"\$(\w+)", lambda match: variables[match[1]], place)
        # Unlike Path.expanduser, this does not raise for a user without a home.
        folder = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111
        is_its_own = place == places[-1] or (
            place == "$TORCH_EXTENSIONS_DIR"
            and all((each / "build.ninja").exists() for each in folder.glob("*"))
        )
        holds_project = working_folder.is_relative_to(folder)
        patterns = ["*"] if is_its_own and not holds_project else kind.patterns.split()
        if holds_project and working_folder != folder:
            top = working_folder.relative_to(folder).parts[0]
            patterns = [each for each in patterns if not fnmatch.fnmatchcase(top, each)]
        if patterns:
            yield folder, patterns, kind.is_common


def make(folder: Path) -> list[Path]:
    """Returns the folders that it had to make, the outermost first."""
    made = []
    for each in [*reversed(folder.parents), folder]:
        with contextlib.suppress(OSError):
            each.mkdir()
            made.append(each)
    return made


def hold(owner: Path, folder: Path) -> bool:
    """Keeps other checks from removing an empty cache. Returns whether the folder is there."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    _held.setdefault(owner, []).append(descriptor)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return folder.is_dir()


def release(owner: Path, made: list[Path]) -> None:
    """Removes those of the folders that were made for `owner` that nobody has used."""
    for descriptor in _held.pop(owner, []):
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
    for folder in reversed(made):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            folder.rmdir()


def _variables() -> dict[str, str]:
    home = os.path.expanduser("~")  # noqa: PTH111
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    given = {name: value for name, value in os.environ.items() if value}
    found = {"HOME": home, "USER": user, "TMPDIR": tempfile.gettempdir()}
    return {"XDG_CACHE_HOME": f"{home}/.cache", **given, **found}
