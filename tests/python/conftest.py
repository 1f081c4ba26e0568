"""Makes `import amp_regress` find this checkout and its build, here and in subprocesses.

The folders mirror the package. `support` has the loops and programs that the tests share.
"""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]

sys.path[:0] = [str(ROOT / "python"), str(ROOT / "tests/python/support")]
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")])
)
os.environ["AMP_REGRESS_BUILD"] = os.path.realpath(
    os.environ.get("AMP_REGRESS_BUILD", ROOT / "build")
)
# A forked DataLoader worker hangs if it collects an earlier test's process group.
os.register_at_fork(after_in_child=gc.freeze)


@pytest.fixture(scope="session", autouse=True)
def _keeps_modules_loaded():
    """PyTorch and the package import parts of themselves late, which pytester would unload."""

    def forget_test_modules(_):
        for name, module in list(sys.modules.items()):
            if name.startswith("test_") and not Path(module.__file__).is_relative_to(ROOT):
                del sys.modules[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_test_modules)
        yield


@pytest.fixture
def project(tmp_path):
    """A folder for a user's scripts, in which `amp_regress python` can be run."""
    from scripts import Project

    return Project(tmp_path)


@pytest.fixture(autouse=True)
def _leaves_the_arithmetic_switches_alone():
    """They belong to the process, so one that is left on fails some later test instead."""

    def switches():
        products = torch.backends.cuda.matmul
        return {
            "TF32 products": products.fp32_precision == "tf32",
            "TF32 convolutions": torch.backends.cudnn.conv.fp32_precision == "tf32",
            "fp16 accumulation": products.allow_fp16_accumulation,
            "fp16 reductions": products.allow_fp16_reduced_precision_reduction,
        }

    before = switches()
    yield
    assert switches() == before
