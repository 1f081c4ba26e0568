import shutil

import pytest
from program.runner import SMALL, Program

from report.folders import HOSTILE, copy_as_real_gpu, editing


@pytest.fixture(scope="session")
def night(build, tmp_path_factory):
    """A program whose folder has `before` and `after`: reports with every state of a cell."""
    folder = tmp_path_factory.mktemp("night")
    suite = Program(build / "bin/fixture_suite", folder)
    amp = Program(build / "bin/amp_regress", folder)
    fp16 = "--filter 'small/*/fp16/*' --emulate a100"
    suite(f"accept {fp16}")
    suite(f"{fp16} --out sound")
    amp("--filter 'double*/fp16/*' --filter 'double*/tf32/*' --emulate v100 --out v100")
    suite(f"--filter {SMALL} --out drifted", status=1, env={"FIXTURE_DRIFT": "1.1"})
    suite("--filter 'small/*/fp16/none/off' --out cured", 1, env={"FIXTURE_EXPECTS_NAN": "1"})
    copy_as_real_gpu(folder / "sound", folder / "h100")
    with editing(folder / "h100") as results:
        results["environment"]["libc"] = HOSTILE
        results["sources"]["small"] = "javascript:document.title=1"
        results["cells"][0] |= {
            "status": "fail",
            "reason": f"{HOSTILE}\n\n# second\x1b line",
            "notes": [HOSTILE],
            "command": HOSTILE,
            "host": "node7",
            "gpu_uuid": "GPU-1234",
            "reproducible": False,
        }
    suite("report sound v100 --out before")
    suite(
        "report drifted cured v100 h100 --baseline before --require cuda_t4 --out after", status=1
    )
    return suite


@pytest.fixture
def reporter(night, suite):
    """A program with its own copy of the night's folders."""
    shutil.copytree(night.folder, suite.folder, dirs_exist_ok=True)
    return suite
