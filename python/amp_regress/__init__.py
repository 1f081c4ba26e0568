"""Finds mixed-precision failures of PyTorch models, on a GPU or with a GPU's arithmetic.

`watch` checks a loop as it runs, `explain` reruns it to find the cause and a fix, and `Recorder`
saves the step that fails in a long run. `emulate` stands in for the GPU. Every example of the
package starts from this loop:

```python
import amp_regress
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(init_scale=256)
batches = [torch.randn(32, 16) for _ in range(4)]
too_large = [torch.full((32, 16), 1e5)]  # The largest fp16 value is 65,504.


def step(batch):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = model(batch).pow(2).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss
```
"""

import importlib
import inspect
import os
import sys
import traceback
from typing import TYPE_CHECKING

from amp_regress import _installation, _stub_docs

if TYPE_CHECKING:
    from amp_regress._checks.comparison import Comparison as Comparison
    from amp_regress._checks.comparison import assert_equivalent as assert_equivalent
    from amp_regress._checks.comparison import compare as compare
    from amp_regress._checks.explain import Explanation as Explanation
    from amp_regress._checks.explain import explain as explain
    from amp_regress._checks.gate import CheckFailed as CheckFailed
    from amp_regress._checks.gate import Gate as Gate
    from amp_regress._checks.gate import Measured as Measured
    from amp_regress._checks.gradients import GradientDistance as GradientDistance
    from amp_regress._core import Gpu as Gpu
    from amp_regress._core import __version__ as __version__
    from amp_regress._core.diagnosis import Effect as Effect
    from amp_regress._core.diagnosis import Fault as Fault
    from amp_regress._core.diagnosis import Finding as Finding
    from amp_regress._core.diagnosis import Fix as Fix
    from amp_regress._core.diagnosis import Headroom as Headroom
    from amp_regress._core.diagnosis import Margin as Margin
    from amp_regress._core.diagnosis import Period as Period
    from amp_regress._core.diagnosis import RaisedError as RaisedError
    from amp_regress._emulation.context import Emulation as Emulation
    from amp_regress._emulation.context import current_emulation as current_emulation
    from amp_regress._emulation.context import emulate as emulate
    from amp_regress._emulation.context import emulated_gpus as emulated_gpus
    from amp_regress._errors import UnemulatedOpWarning as UnemulatedOpWarning
    from amp_regress._errors import UnsupportedError as UnsupportedError
    from amp_regress._keep_in_fp32 import keep_in_fp32 as keep_in_fp32
    from amp_regress._observe.watch import Watch as Watch
    from amp_regress._observe.watch import watch as watch
    from amp_regress._recording.files import RecordingError as RecordingError
    from amp_regress._recording.recorder import Recorder as Recorder
    from amp_regress._recording.recorder import TrainingStopped as TrainingStopped
    from amp_regress._recording.recording import Recording as Recording

# Each name is loaded on first use. pytest imports this package in every project of an environment,
# and those that do not use it must not wait for PyTorch, or fail over it.
_MODULES = {
    "CheckFailed": "_checks.gate",
    "Comparison": "_checks.comparison",
    "Effect": "_core.diagnosis",
    "Emulation": "_emulation.context",
    "Explanation": "_checks.explain",
    "Fault": "_core.diagnosis",
    "Finding": "_core.diagnosis",
    "Fix": "_core.diagnosis",
    "Gate": "_checks.gate",
    "Gpu": "_core",
    "GradientDistance": "_checks.gradients",
    "Headroom": "_core.diagnosis",
    "Margin": "_core.diagnosis",
    "Measured": "_checks.gate",
    "Period": "_core.diagnosis",
    "RaisedError": "_core.diagnosis",
    "Recorder": "_recording.recorder",
    "Recording": "_recording.recording",
    "RecordingError": "_recording.files",
    "TrainingStopped": "_recording.recorder",
    "UnemulatedOpWarning": "_errors",
    "UnsupportedError": "_errors",
    "Watch": "_observe.watch",
    "__version__": "_core",
    "assert_equivalent": "_checks.comparison",
    "compare": "_checks.comparison",
    "current_emulation": "_emulation.context",
    "emulate": "_emulation.context",
    "emulated_gpus": "_emulation.context",
    "explain": "_checks.explain",
    "keep_in_fp32": "_keep_in_fp32",
    "watch": "_observe.watch",
}
__all__ = sorted(name for name in _MODULES if name != "__version__")

# In a checkout, the compiled parts lie in the build folder.
if _build := os.environ.get("AMP_REGRESS_BUILD"):
    __path__.append(os.path.realpath(f"{_build}/python/amp_regress"))


def _load() -> None:
    """Makes `amp_regress._core` safe to import."""
    _installation.load_libraries()
    importlib.import_module(f"{__name__}._torch.switched_off")


def _is_imported_for_a_tool() -> bool:
    """Whether this import is on its way to the plugin or the command, which need no PyTorch."""
    if "_is_for_a_tool" in globals():  # A check's sitecustomize sets this.
        return True
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == __name__:
        return True
    tools = tuple(f"{__name__}.{name}" for name in ("pytest_plugin", "_command", "_script"))
    return any(
        frame.f_code.co_name == "_find_and_load" and frame.f_locals["name"].startswith(tools)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load()
        importlib.import_module(f"{__name__}._core")  # It makes its own submodules.
        value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        if isinstance(value, type) and _MODULES[name].startswith("_core"):
            _stub_docs.add_docstring(value, _MODULES[name])
        globals()[name] = value
        return value


def load_ipython_extension(shell: object) -> None:
    """`%load_ext amp_regress` calls this, for the cell magic `%%amp_regress`."""
    _load()
    importlib.import_module(f"{__name__}._core")
    importlib.import_module(f"{__name__}._script.notebooks.magic").register(shell)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


if not _is_imported_for_a_tool():
    _load()
