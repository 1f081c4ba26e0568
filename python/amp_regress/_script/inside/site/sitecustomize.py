"""Python imports this as it starts, because a check puts this folder first on PYTHONPATH.

The interpreter may be another than the check's own. If it lacks the package, it gets the check's.
"""

import importlib.machinery
import importlib.util
import os
import sys

_PACKAGE = os.path.realpath(os.path.join(os.path.realpath(__file__), "../../../.."))  # noqa: PTH118


def _run_the_next_one() -> None:
    """Debian, conda and users have a sitecustomize too."""
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]  # noqa: PTH120
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


def _follow() -> None:
    spec = importlib.machinery.PathFinder.find_spec("amp_regress")
    if not (spec and os.path.isdir(f"{spec.origin}".replace("__init__.py", "_script/inside"))):  # noqa: PTH112
        folder = _PACKAGE.rpartition("/")[0]
        spec = importlib.machinery.PathFinder.find_spec("amp_regress", [folder])
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
        vars(package)["_is_for_a_tool"] = True
        spec.loader.exec_module(package)
        importlib.import_module("amp_regress._script.inside.startup").start()


try:
    _run_the_next_one()
finally:
    # The check hears of an older Python if that loads PyTorch.
    if sys.version_info >= (3, 10) and "AMP_REGRESS_CHECK" in os.environ:
        _follow()
