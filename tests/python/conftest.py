"""Makes `import amp_regress` find this checkout and its build, here and in subprocesses."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

sys.path.insert(0, str(ROOT / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")])
)
os.environ["AMP_REGRESS_BUILD"] = os.path.realpath(
    os.environ.get("AMP_REGRESS_BUILD", ROOT / "build")
)
