"""The `amp` fixture, which runs a test once for each GPU and precision.

pytest loads this module in every project of an environment, so it imports PyTorch only for a test
that asks for the fixture.
"""

from __future__ import annotations

import contextlib
import functools
import random
import shlex
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import amp_regress
from amp_regress._plugin.choices import (
    FIXTURE,
    Choice,
    choice_of,
    choices_for,
    choices_of,
    markers_of_parameters,
)
from amp_regress._plugin.names import claim_name, identity_of, name_of_check
from amp_regress._plugin.reporter import Reporter, printable

if TYPE_CHECKING:
    from amp_regress._checks.gate import Gate, Options
    from amp_regress._core import Gpu

_GATE = pytest.StashKey[tuple["Gate", "Options"]]()
_ALL_CHOICES = pytest.StashKey[list[Choice]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("amp_regress", "mixed-precision checks").addoption
    add(
        "--amp-gpus",
        metavar="A,B",
        help="the GPUs to emulate, all, or cuda, which is an error without one; replaces the "
        "markers' lists",
    )
    add(
        "--amp-precisions",
        metavar="A,B",
        help="of fp32, tf32, bf16, fp16, fp8; replaces the markers' lists",
    )
    add(
        "--amp-out",
        metavar="DIR",
        help="write results.json, the reports and the traces here, in place of the last run's. "
        "They are red whenever pytest is: a failure outside a check is a cell named pytest_...",
    )
    add(
        "--amp-golden", metavar="DIR", help="the goldens' folder (default: golden, beside the test)"
    )
    add("--amp-accept", action="store_true", help="record the goldens of checks with golden=True")
    add(
        "--amp-explain",
        choices=("fixes", "cause", "off"),
        default="fixes",
        help="how far to look into a run that goes wrong (default: fixes); -v shows the details",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "amp(gpus, precisions, allow): run a test that has the amp fixture on each of these",
    )
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config), "amp_regress_reporter")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if FIXTURE not in metafunc.fixturenames:
        if any(
            marker.name == "amp" and marker.kwargs for marker in metafunc.definition.own_markers
        ):
            pytest.fail(
                f"{metafunc.definition.name} has the amp marker, and needs the amp fixture",
                pytrace=False,
            )
        return
    config = metafunc.config
    choices = config.stash.get(_ALL_CHOICES, None) or choices_for(
        config, metafunc.definition.iter_markers("amp")
    )
    if choices != [Choice()]:
        ids = [one.id or getattr(pytest, "HIDDEN_PARAM", "") for one in choices]
        metafunc.parametrize(FIXTURE, choices, indirect=True, ids=ids)


@pytest.hookimpl(hookwrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Generator[None, Any, None]:
    outcome = yield
    if outcome.excinfo is None:
        try:
            outcome.force_result(_with_own_choices(outcome.get_result(), collector, name, obj))
        except Exception as error:
            # Newer releases warn about a wrapper that raises, and older ones have no other way.
            if not hasattr(outcome, "force_exception"):
                raise
            outcome.force_exception(error)


def _with_own_choices(
    made: Any, collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Any:
    stash = collector.config.stash
    items = made if isinstance(made, list) else []
    if _ALL_CHOICES in stash or not any(FIXTURE in getattr(i, "fixturenames", ()) for i in items):
        return made
    if any(map(markers_of_parameters, items)):
        # These markers only show once the tests are made. So make them again, with every choice.
        stash[_ALL_CHOICES] = list(dict.fromkeys(one for i in items for one in choices_of(i)))
        try:
            items = collector.ihook.pytest_pycollect_makeitem(
                collector=collector, name=name, obj=obj
            )
        finally:
            del stash[_ALL_CHOICES]
        items = [item for item in items if choice_of(item) in choices_of(item)]
    for item in items:
        claim_name(item)
    return items


@pytest.fixture
def _amp_choice(request: pytest.FixtureRequest) -> Choice:
    return getattr(request, "param", Choice())


@pytest.fixture
def amp(request: pytest.FixtureRequest, _amp_choice: Choice) -> Iterator[Gate]:
    """Runs the test on a real or an emulated GPU, with seeded random numbers. Call `amp.check`."""
    gate_type = amp_regress.Gate  # Checks PyTorch's version before the extension is loaded.
    from amp_regress._checks.gate import Options
    from amp_regress._core import checks
    from amp_regress._observe.allow import allow_rules, rules_in
    from amp_regress._rerun.accelerate_state import keeping_accelerate_state

    config, item = request.config, request.node
    gpu = _gpu_named(_amp_choice.gpu, must_exist=config.option.amp_gpus is not None)
    golden = config.option.amp_golden
    marked = [
        rule for each in item.iter_markers("amp") for rule in rules_in(each.kwargs.get("allow"))
    ]
    goldens = config.invocation_params.dir / golden if golden else item.path.parent / "golden"
    names = functools.partial(
        name_of_check, item, goldens=None if config.option.amp_accept else goldens
    )
    options = Options(
        name=names(1),
        name_of_check=names,
        command=_command_for(item),
        golden_folder=goldens,
        accept=config.option.amp_accept,
        explain=config.option.amp_explain,
        gpu_was_named=_amp_choice.gpu is not None,
        keeps_traces=config.option.amp_out is not None,
        allow=allow_rules(marked, near=item.path.parent),
        verbose=config.option.verbose > 0,
    )
    gate = gate_type(gpu, _amp_choice.precision, options)
    item.stash[_GATE] = gate, options
    if _amp_choice.precision == "tf32" and not gpu.has_tf32:
        pytest.skip(f"the {gpu.name} has no TF32")
    if _amp_choice.precision == "fp8" and not gpu.has_fp8:
        pytest.skip(f"the {gpu.name} has no fp8, which needs compute capability 8.9")
    device = amp_regress.emulate(gpu) if gpu.emulated else checks.repeatable_cuda()
    with _seeded(on_real_gpu=not gpu.emulated), keeping_accelerate_state(), device:
        yield gate


def _gpu_named(name: str | None, must_exist: bool) -> Gpu:
    from amp_regress._core import checks
    from amp_regress._rerun.settings import DEFAULT_GPU

    if name not in (None, "cuda"):
        return amp_regress.emulate(str(name)).gpu
    try:
        real = next(iter(checks.find_real_gpus()), None)
    except ValueError as error:
        # A broken driver must not turn into a green run.
        problem = str(error).partition("\n")[0]
        pytest.fail(f"{problem}\nto emulate a GPU instead, add --amp-gpus a100", pytrace=False)
    if real is None and name == "cuda":
        if must_exist:
            pytest.fail("--amp-gpus cuda: this machine has no NVIDIA GPU", pytrace=False)
        pytest.skip("this machine has no NVIDIA GPU")
    return real or amp_regress.emulate(DEFAULT_GPU).gpu


@contextlib.contextmanager
def _seeded(on_real_gpu: bool) -> Iterator[None]:
    import torch

    from amp_regress._emulation.generator import gpu_generator
    from amp_regress._rerun.snapshot import saved_global_generators

    restore = saved_global_generators(on_real_gpu)
    (torch.manual_seed if on_real_gpu else torch.default_generator.manual_seed)(0)
    gpu_generator.manual_seed(0)
    random.seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)
    try:
        yield
    finally:
        restore()


def _command_for(item: pytest.Item) -> str:
    words = ["pytest", item.config.cwd_relative_nodeid(item.nodeid)]
    for name in ("gpus", "precisions", "golden"):
        if value := item.config.getoption(f"amp_{name}"):
            words.append(f"--amp-{name}={value}")
    return printable(shlex.join(words))


# The newer `wrapper=True` needs pluggy 1.1, and an older one would fail to load any test.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if (
        _GATE not in item.stash
        or call.when == "teardown"
        or (call.when == "setup" and report.passed)
    ):
        return
    from amp_regress._checks.gate import CheckFailed, unfinished_verdict

    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, CheckFailed) and report.failed and error.__cause__ is None:
        report.longrepr = str(error)
    if report.failed and (text := printable(report.longreprtext)) != report.longreprtext:
        report.longrepr = text  # Or the log, with the verdicts in it, is no longer UTF-8.
    gate, options = item.stash[_GATE]
    test = printable(f"{item.nodeid.partition('::')[0]} {identity_of(item).partition(' ')[2]}")
    place = {"test": test.strip(), "golden_folder": printable(str(options.golden_folder))}
    cells = [cell | place for cell in options.verdicts]
    # The reports must not be greener than pytest.
    if error is not None and not isinstance(error, CheckFailed):
        reason = printable(f"{type(error).__name__}: {error}")
        cells.append(unfinished_verdict(gate, options, reason, report.skipped))
    # pytest-xdist sends a report's attributes along with it.
    vars(report)["amp_cells"] = cells
