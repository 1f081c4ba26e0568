"""The checks behind pytest's `amp` fixture."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch.nn import Module

from amp_regress._checks.explain import (
    MaxDivergence,
    divergence_bound,
    explain_loop,
    require_bound,
)
from amp_regress._checks.gradients import GradientCheck, GradientDistance
from amp_regress._checks.resume import (
    SCALER,
    Checkpointer,
    differing,
    go_through_checkpoint,
    helper_digests,
    state_digest,
)
from amp_regress._checks.user_loop import FilePath, loop_of
from amp_regress._core import Gpu, checks, diagnosis
from amp_regress._core.diagnosis import Headroom
from amp_regress._observe.allow import Allow, rules_in
from amp_regress._rerun.core_loop import core_loop
from amp_regress._rerun.loop import Loop, Step
from amp_regress._rerun.run import Run
from amp_regress._rerun.settings import DTYPES, Settings, is_real
from amp_regress._rerun.snapshot import Snapshot

DEFAULT_HEADROOM = 1.0


class CheckFailed(AssertionError):
    """What `amp.check` raises. Its text is the whole report, so pytest shows no traceback.

    Examples:
        ```python
        import pytest


        def test_that_an_overflow_is_caught(amp):
            with pytest.raises(amp_regress.CheckFailed, match="overflows fp16"):
                amp.check(model, step, too_large)
        ```
    """


@dataclass(frozen=True)
class Options:
    """What pytest decides for one test."""

    name: str
    command: str
    golden_folder: Path
    accept: bool
    explain: str
    gpu_was_named: bool
    keeps_traces: bool
    allow: list[str] = field(default_factory=list)
    """The rules of the markers and of pyproject.toml."""
    verdicts: list[dict[str, Any]] = field(default_factory=list)
    """Each check adds its own."""
    name_of_check: Callable[[int], str] | None = None
    verbose: bool = False

    def name_for(self, number: int) -> str:
        """For the test's check of this number, from 1."""
        if self.name_of_check is not None:
            return self.name_of_check(number)
        return f"{self.name}_{number}" if number > 1 else self.name


@dataclass(frozen=True)
class Measured:
    """The figures of a check that passed.

    Examples:
        ```python
        def test_headroom(amp):
            assert amp.check(model, step, batches).headroom.bits > 4
        ```
    """

    headroom: Headroom
    """How close the run came to overflow."""
    gradient_errors: list[GradientDistance]
    """One for each module, largest first; empty where gradients were not compared."""


class Gate:
    """The value of pytest's `amp` fixture: one GPU and one precision.

    A test that has the fixture runs once for each GPU and precision of its `amp` marker, inside
    that GPU's emulation and with seeded random numbers. A fixture that builds the model has to ask
    for `amp` too. The marker also works on one `pytest.param`, and takes:

    - `gpus`: names from `amp_regress devices`, "all", or "cuda", which is skipped without a GPU. By
      default a recording's GPU, or this machine's, or else "a100".
    - `precisions`: "fp32", "tf32", "bf16", "fp16" and "fp8". By default the step runs as it is
      written. A loop without a scaler gets a dynamic one in fp16, and a model without fp8 products
      gets them in its linear layers. "tf32" and "fp8" are skipped on a GPU without them.
      A step that switches autocast off keeps it off.
    - `allow`: rules for faults and findings to set aside.

    Examples:
        ```python
        import pytest


        @pytest.mark.amp(gpus=["t4", "a100"], precisions=["fp16", "bf16"])
        def test_step(amp):
            amp.check(model, step, batches)
        ```
    """

    def __init__(self, gpu: Gpu, precision: str | None, options: Options) -> None:
        self.gpu = gpu
        """The `Gpu` that the test runs on."""
        self.precision = precision
        """A name such as "bf16", or None where the step function runs as it is written."""
        self._options = options
        self._verdicts = options.verdicts

    def __repr__(self) -> str:
        return f"<amp: {self.gpu.id}, {self.precision or 'as written'}>"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of that precision, for code that takes it as a setting."""
        if self.precision is None:
            raise ValueError("amp.dtype needs @pytest.mark.amp(precisions=[...])")
        return DTYPES[self.precision]

    def check(
        self,
        model: Module | Any,
        step: Step | None = None,
        batches: Iterable[Any] | Any = None,
        *,
        recording: FilePath | None = None,
        steps: int | None = None,
        save: Checkpointer | None = None,
        load: Checkpointer | None = None,
        min_headroom: float | None = DEFAULT_HEADROOM,
        max_gradient_error: float | Literal["auto"] | None = "auto",
        max_divergence: MaxDivergence = "auto",
        loss_scale: float = 1.0,
        allow: Allow = None,
        golden: bool = False,
    ) -> Measured:
        """Trains `model` with `step`, and raises `CheckFailed` unless the run is sound.

        The run has to be healthy beside the same code in fp32, with no fault and no finding. The
        arguments that `explain` also has mean the same, and a trainer can stand in for the model
        here too.

        Args:
            save: Your own code that writes a checkpoint to a path. It is called halfway through the
                run.
            load: Your own code that loads it into the objects that `step` uses, after all state was
                reset. The run must then continue bit for bit, or on a real GPU within 1%. With
                dropout or shuffling, that needs the random state too. The failure names what did
                not come back. A plain counter is missed unless it changes the run within its steps.
            min_headroom: The least distance from overflow, in bits, or None. A constant mask does
                not count.
            max_gradient_error: How far a module's gradient may lie from fp32's as it reaches the
                optimiser, as a share of its norm. "auto" measures the bound, and None compares
                nothing.
            golden: Whether to hold the run to a trace that `--amp-accept` recorded. Its folder is
                named after the test, with `_2` for the second check.
        """
        __tracebackhide__ = True
        divergence = divergence_bound(max_divergence)
        require_bound("min_headroom", min_headroom)
        gradient_bound = None if max_gradient_error == "auto" else max_gradient_error
        require_bound("max_gradient_error", gradient_bound)
        if (save is None) != (load is None):
            raise TypeError("pass both `save` and `load`, or neither")
        rules = rules_in(allow) + self._options.allow
        is_fixed = self.gpu.emulated and (self._options.gpu_was_named or recording is None)
        gpu = self.gpu if is_fixed else None
        with loop_of(
            model, step, batches, recording=recording, steps=steps, gpu=gpu, loss_scale=loss_scale
        ) as loop:
            if is_real(self.gpu) and not is_real(loop.gpu):
                raise ValueError(f"this test is for the {self.gpu.name}: call model.cuda()")
            if save is not None and loop.steps < 2:
                raise ValueError("checking `save` and `load` takes at least 2 steps")
            name = self._options.name_for(len(self._verdicts) + 1)
            cell = _Cell(loop, self.precision, name, rules)
            cell.train_watched(max_gradient_error is not None, save is not None)
            cell.verdict.command = self._options.command
            cell.check_outcome(divergence)
            went_wrong = bool(cell.verdict.reasons)
            if not went_wrong:
                cell.check_headroom(min_headroom)
                if max_gradient_error is not None:
                    cell.check_gradients(gradient_bound)
                if save is not None and load is not None:
                    cell.check_resume(save, load)
            if golden:
                cell.check_golden(self._options)
            found = cell.found(self._options.verbose)
            lead = found or cell.lost_state
            if went_wrong and self._options.explain != "off":
                search = self._options.explain == "fixes"
                answer = explain_loop(loop, name, cell.settings, divergence, search, rules)
                found = answer.details() if self._options.verbose else str(answer)
                lead = "" if answer.ok else found
            if found:
                cell.verdict.fail(found)
        self._verdicts.append(cell.verdict.pack(self._options.keeps_traces))
        if reasons := self._verdicts[-1]["reasons"]:
            raise CheckFailed(_failure_text(cell.id, reasons, lead)) from cell.exception
        return Measured(cell.headroom, cell.gradient_errors)


def _failure_text(cell: str, reasons: list[str], lead: str) -> str:
    """pytest's summary shows the first line, so `lead`, the reason that says most, comes first."""
    if lead not in reasons:
        return "\n\n".join([*reasons, f"FAIL {cell}"])
    others = "\n\n".join(each for each in reasons if each != lead)
    return f"{lead}\n\nFAIL {cell}" + (f": {others}" if others else "")


def unfinished_verdict(gate: Gate, options: Options, reason: str, skipped: bool) -> dict[str, Any]:
    """For a test that was skipped, or that raised outside `check`."""
    cell = Settings(gate.gpu, gate.precision or "fp32", "off").cell(options.name)
    verdict = checks.Verdict(cell, gate.gpu.emulated)
    verdict.command = options.command
    verdict.fail(reason)
    return verdict.pack(False) | ({"skipped": True} if skipped else {})


class _Cell:
    """One watched run, and the further runs that it is compared with."""

    def __init__(self, loop: Loop, precision: str | None, name: str, allow: list[str]) -> None:
        self._loop, self._allow = loop, allow
        setup = loop.setup
        self.settings, note = loop.in_precision(precision), None
        if setup.switches_autocast_off and self.settings.precision in ("fp16", "bf16"):
            if setup.narrow_dtype is None:
                self.settings = loop.as_written
                note = (
                    "the step function switches autocast off, "
                    f"so {precision} ran as {self.settings.precision}"
                )
        elif self.settings.scaler != loop.as_written.scaler:
            note = "the step function has no GradScaler, so one was added"
        elif precision is None and setup.narrow_dtype is None:
            note = "the step function uses neither fp16 nor bf16; give the marker `precisions`"
        self.id = self.settings.cell(name)
        self._name = name
        self.verdict = checks.Verdict(self.id, not is_real(loop.gpu))
        self.verdict.first_step = loop.first_step
        self.gradient_errors: list[GradientDistance] = []
        self.lost_state = ""
        """What the user's checkpoint lacks, in words."""
        if note:
            self.verdict.note(note)
        self._last_state: Snapshot | None = None

    def check_outcome(self, divergence: float | None) -> None:
        def sound_run(seed: int) -> checks.Trace:
            return self._train(Settings(self.settings.gpu, "fp32", "off", weights_seed=seed))

        control = None
        if self._trace.is_sound():
            settings = Settings(self.settings.gpu, "fp32", "off")
            is_own = (self.settings.precision, self.settings.scaler) == ("fp32", "off")
            control = self._trace if is_own else self._train(settings)
        self.verdict.judge_outcome(self._trace, control, divergence, sound_run)
        for note in self._loop.notes:
            self.verdict.note(note)
        if control is not None and control.error:
            self.verdict.fail(f"nothing could be compared, since fp32 raised {control.error}")
        if not (self._seen.ok or self.verdict.reasons):
            self.verdict.fail(self._seen.verdict)
        if self._trace.unemulated_ops:
            self.verdict.note(f"NOT EMULATED: {', '.join(self._trace.unemulated_ops)}")

    def found(self, in_detail: bool) -> str:
        """The fault or the findings of the watched run, in words."""
        return "" if self._seen.ok else self._seen.summary(in_detail).strip()

    def check_headroom(self, floor: float | None) -> None:
        if self.headroom.closest:
            self.verdict.note(f"headroom {self.headroom.bits:.1f} bits")
        if floor is not None and self.headroom.bits < floor:
            self.verdict.fail(
                f"an op is close to overflow: the headroom is {self.headroom.bits:.1f} bits, "
                f"under min_headroom={floor:g}\n{self.headroom}"
                "Run the first of these ops in fp32, or use bf16."
            )

    def check_gradients(self, bound: float | None) -> None:
        check = GradientCheck(self._loop, self.settings, bound)
        errors = self.gradient_errors = check.distances(self._trace, self._last_state)
        for note in check.notes:
            self.verdict.note(note)
        if errors:
            self.verdict.note(f"gradients up to {errors[0].error:.1%} from fp32's")
        if far := [each for each in errors if each.error > each.bound]:
            lines = [
                f"the gradients of {len(far)} of {len(errors)} modules are too far from fp32's "
                "(max_gradient_error sets another bound)"
            ]
            for each in far[:5]:
                module = each.module or "the model itself"
                lines.append(f"  {each.error:7.1%}, at most {each.bound:.0%} allowed: {module}")
            if far[0].is_of_last_step:
                lines[0] = f"in the last step, {lines[0]}"
            if self._loop.setup.scalers and not self._loop.setup.stepping_scalers:
                lines.append("The step scales its loss, and never calls scaler.step(optimizer).")
            self.verdict.fail("\n".join(lines))

    def check_resume(self, save: Checkpointer, load: Checkpointer) -> None:
        halfway = self._loop.steps // 2
        with Run(self._loop, self.settings, keeps_digests=True) as run:
            run.train(halfway)
            lost = go_through_checkpoint(self._loop, run, save, load)
            run.train(self._loop.steps)
            self._finish(run, self.settings)
            stayed_lost = differing(self._last_helpers, helper_digests(self._loop))
        continues = self.verdict.judge_resume(run.trace, halfway)
        # A real GPU's runs are compared within a tolerance, which a short run's scaler can pass.
        if continues and SCALER not in lost:
            lost = [name for name in lost if name in stayed_lost]
        if lost:
            self.lost_state = (
                f"save and load did not bring back: {', '.join(lost)}\n"
                "Put that state in the checkpoint, and load it into the same objects."
            )
            self.verdict.fail(self.lost_state)

    def check_golden(self, options: Options) -> None:
        def rerun(variant: int) -> checks.Trace:
            return self._train(dataclasses.replace(self.settings, rounding_variant=variant))

        if self.verdict.reasons:
            return  # Nothing that fails becomes a golden.
        if options.accept:
            change = self.verdict.accept_golden(str(options.golden_folder), rerun)
            self.verdict.note(f"golden {change}")
        accept_command = f"{options.command} --amp-accept"
        self.verdict.judge_golden(str(options.golden_folder), accept_command)
        if self.verdict.reasons:
            self.verdict.fail(f"if intended:  {accept_command}")

    def train_watched(self, keeps_state: bool, keeps_helpers: bool) -> None:
        """Call it first. The gradients' check needs the state, and the resume check the helpers."""
        with Run(self._loop, self.settings, keeps_digests=True) as run:
            watch = diagnosis.Watch(diagnosis.WatchOptions(self._allow))
            try:
                while len(run.trace) < self._loop.steps and not run.trace.has_ended():
                    if keeps_state and 0 < len(run.trace) == self._loop.steps - 1:
                        self._last_state = self._loop.new_snapshot()
                    watch.name_tensors(run.state())
                    watch.begin_step(self._loop.first_step + len(run.trace))
                    run.step(watch)
            finally:
                watch.stop()
            self._finish(run, self.settings)
            self._last_helpers = helper_digests(self._loop) if keeps_helpers else []
            evidence = diagnosis.Evidence(watch, run.trace, run.state())
        self._trace, self.exception, self.headroom = run.trace, run.exception, watch.headroom()
        described = core_loop(self._name, self.settings, self._loop.setup, (), False)
        self._seen = described.without_reruns(evidence)

    def _train(self, settings: Settings) -> checks.Trace:
        with Run(self._loop, settings, keeps_digests=True) as run:
            run.train(self._loop.steps)
            self._finish(run, settings)
        return run.trace

    def _finish(self, run: Run, settings: Settings) -> None:
        trace = run.trace
        trace.id = self.id if settings is self.settings else settings.cell(self._name)
        trace.state_digest = state_digest(self._loop)
        weights = sum(parameter.numel() for parameter in self._loop.parameters)
        trace.settings = {"parameters": str(weights), "steps": str(self._loop.steps)}
        # PyTorch's own CPU kernels split their sums by thread.
        threads = {"threads": str(torch.get_num_threads())}
        trace.environment = checks.environment_of(settings.gpu) | threads
