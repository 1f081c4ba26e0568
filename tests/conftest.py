import os
import signal
import sys
from pathlib import Path

import pytest
from program.runner import Program

ROOT = Path(__file__).resolve().parent.parent

# They need libraries that only `ci/nightly recipes` installs.
collect_ignore = ["recipes"]

# xdist's controller imports the class of each warning that a worker reports, and dies if it cannot.
sys.path.append(str(ROOT / "python"))

# A shell's background job ignores Ctrl-C, and so would each program that a test interrupts.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("AMP_REGRESS_BUILD", ROOT / "build"))


@pytest.fixture
def amp(build, tmp_path):
    """The real program, in an empty folder."""
    return Program(build / "bin/amp_regress", tmp_path)


@pytest.fixture
def suite(build, tmp_path):
    """The same program with the scenarios of fixtures/scenarios.cpp, and goldens in ./golden."""
    return Program(build / "bin/fixture_suite", tmp_path)


@pytest.fixture(scope="module")
def driver():
    """Headless Chromium."""
    from report import browser

    if not browser.is_installed():
        pytest.skip("chromium or chromedriver is not installed")
    with browser.start() as started:
        yield started
