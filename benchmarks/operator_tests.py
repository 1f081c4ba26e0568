#!/usr/bin/env python3
"""Runs a kernel library's own tests under emulation, and counts its kernels that pass.

    cd Liger-Kernel && operator_tests.py liger.jsonl test/transformers
    cd flash-linear-attention && operator_tests.py fla.jsonl tests/ops tests/modules

Each test function runs once, with its smallest parameters, and the smallest tests run first. The
results go to the file as they come, and a second run goes on where the first one stopped. A kernel
passes if a test that launches it passes, and none fails.
"""

import argparse
import collections
import json
import math
import resource
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

import amp_regress
from amp_regress._torch.patches import target

# Some tests fill a whole card, to overflow a 32-bit offset.
MOST_BYTES = 3 << 30


class OutOfTime(BaseException):
    pass


def size_of(value: object) -> float:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return math.prod(map(size_of, value))
    return max(value, 1) if type(value) is int else 1


def size_of_test(item: pytest.Item) -> float:
    """Sequence boundaries count by their last. A test that states no size goes last."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    size = size_of([x[-1] if "seqlens" in name and x else x for name, x in parameters.items()])
    return size if size > 1 else math.inf


def function_of(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]


class Runner:
    def __init__(self, results: Path, seconds: float) -> None:
        self._results, self._seconds = results, seconds
        self._kernels: set[str] = set()

    def note_launch(self, run: Callable[..., Any], kernel: Any, /, *args: Any, **kw: Any) -> Any:
        self._kernels.add(f"{kernel.fn.__module__}.{kernel.fn.__name__}")
        return run(kernel, *args, **kw)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = {row["test"].partition("[")[0] for row in read(self._results)}
        smallest: dict[str, pytest.Item] = {}
        for item in sorted(items, key=size_of_test):
            is_skipped = any(
                mark.args[0] is True for mark in item.iter_markers("skipif") if mark.args
            )
            if function_of(item) not in done and not is_skipped:
                smallest.setdefault(function_of(item), item)
        items[:] = smallest.values()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Iterator[None]:
        def stop(*_: object) -> None:
            raise OutOfTime

        self._kernels.clear()
        row = {"test": item.nodeid, "outcome": "passed", "message": ""}
        signal.signal(signal.SIGPROF, stop)
        signal.setitimer(signal.ITIMER_PROF, self._seconds)
        try:
            yield
        except OutOfTime:
            row["outcome"] = "too large"
        except (pytest.skip.Exception, pytest.xfail.Exception):
            row["outcome"] = "skipped"
        except (Exception, pytest.fail.Exception) as error:
            row |= {"outcome": "failed", "message": f"{type(error).__name__}: {error}"[:500]}
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                row["outcome"] = "too large"
        left = signal.setitimer(signal.ITIMER_PROF, 0)[0]
        with self._results.open("a") as file:
            measured = {"seconds": round(self._seconds - left, 1), "kernels": sorted(self._kernels)}
            print(json.dumps(row | measured), file=file)


def read(results: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, results.read_text().splitlines())) if results.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("tests", nargs="*", help="with none, it only counts")
    parser.add_argument("--emulate", default="a100")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time, for each test")
    options = parser.parse_intermixed_args()
    if options.tests:
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        runner = Runner(options.results.resolve(), options.seconds)
        launches = target("triton.runtime.jit.JITFunction.run")
        with amp_regress.emulate(options.emulate), launches.wrapped(runner.note_launch):
            flags = [
                "-q",
                "--continue-on-collection-errors",
                "--override-ini=addopts=",
                "--tb=line",
            ]
            pytest.main([*flags, "--disable-warnings", *options.tests], plugins=[runner])
    rows = read(options.results)
    kernels = collections.defaultdict(set)
    for row in rows:
        kernels[row["outcome"]].update(row["kernels"])
        if row["outcome"] == "failed":
            print(row["test"], " ".join(row["message"].split()), sep="\n    ")
    passed, judged = kernels["passed"] - kernels["failed"], kernels["passed"] | kernels["failed"]
    print("tests:", dict(collections.Counter(row["outcome"] for row in rows)))
    print(f"kernels: {len(passed)} of {len(judged)} pass;", end=" ")
    print(f"{len(kernels['too large'] - judged)} more were only in tests that were too large")


if __name__ == "__main__":
    main()
