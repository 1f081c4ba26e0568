"""Turns a command's first run into an explanation, with or without reruns."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from amp_regress._checks.explain import divergence_bound
from amp_regress._core import diagnosis
from amp_regress._names import plain_name
from amp_regress._observe.training_setup import TrainingSetup
from amp_regress._patches.program import Program
from amp_regress._patches.proposer import Proposer
from amp_regress._rerun.core_loop import core_loop
from amp_regress._rerun.loop import DEFAULT_STEPS
from amp_regress._rerun.settings import Settings
from amp_regress._script.inside.run import gpu_of
from amp_regress._script.mailbox import Plan
from amp_regress._script.options import Command
from amp_regress._script.report import Report, Request
from amp_regress._script.rerunner import Rerunner
from amp_regress._script.reruns import Reruns, has_same_start

_LEAST_SECONDS_FOR_A_RERUN = 120


def alone(command: Command, plan: Plan, report: Report | None) -> diagnosis.Explanation:
    """What one thread's first run shows by itself. Without a report, nothing has computed."""
    if report is None:
        nothing = Settings(gpu_of(plan.profile), "fp32", "off")
        loop = core_loop(_name_of(command), nothing, TrainingSetup(), [], False)
        return loop.without_reruns(diagnosis.Evidence())
    return _loop_of(command, plan, report).without_reruns(report.evidence)


def _name_of(command: Command) -> str:
    return plain_name(Path(command.name).name.removesuffix(".py"))


def _loop_of(command: Command, plan: Plan, report: Report) -> diagnosis.TrainingLoop:
    written, narrow = Settings.unpacked(report.written), report.has_narrow_weights
    loop = core_loop(_name_of(command), written, report.setup, report.remedies, narrow)
    loop.first_step, loop.is_training = report.first_step, report.is_training
    if report.recorded_failure is not None:
        loop.set_recorded_failure(*report.recorded_failure)
    loop.watch_options = diagnosis.WatchOptions(plan.allow, names_models=True)
    return loop


class Explainer:
    """`seconds` is how long the first run took."""

    def __init__(self, rerunner: Rerunner, report: Report, ranks: int, seconds: float) -> None:
        self._rerunner, self._report, self._ranks = rerunner, report, ranks
        self._seconds = max(_LEAST_SECONDS_FOR_A_RERUN, 20 * seconds)
        self._written = Settings.unpacked(report.written)
        self._loop = _loop_of(rerunner.command, rerunner.plan, report)
        program = Program(
            self._written.precision,
            report.setup,
            report.has_narrow_weights,
            rerunner.command.words,
            report.process.source_files if report.process else (),
            report.models,
            report.trained_models,
            self._written.loss_scale,
        )
        self._proposer = Proposer(program)
        self._loop.set_proposer(self._proposer.propose)

    def with_reruns(
        self, progress: Callable[[str], None], on_known: Callable[[diagnosis.Explanation], None]
    ) -> diagnosis.Explanation:
        report, rerunner = self._report, self._rerunner
        seen = alone(rerunner.command, rerunner.plan, report)
        steps = self._loop.steps = self._steps_to_rerun(seen)
        self._loop.most_steps = None if rerunner.plan.steps else steps
        request = Request(
            report.stage,
            report.rank,
            steps,
            True,
            report.written,
            report.written,
            report.setup,
            report.stepping_scalers,
            report.is_training,
        )
        with (
            rerunner.with_imports_of(report.process),
            Reruns(
                rerunner, request, self._proposer, report.process, self._ranks, self._seconds
            ) as reruns,
        ):
            progress("the command as it is")
            # A sound run only has to show that it starts as it did before.
            short = 1 if seen.ok else self._loop.steps_to_verify(report.evidence)
            again = reruns.repeat(short)
            if _obstacle(report.result.trial, again, seen):
                again = reruns.repeat(steps)
            if obstacle := _obstacle(report.result.trial, again, seen):
                seen.notes = [*seen.notes, f"nothing was verified, because {obstacle}."]
                return seen
            notes = []
            if not has_same_start(report.evidence.trace, again.trace):
                self._loop.set_divergence_bound(divergence_bound(None))
                notes.append(
                    "no loss was compared with fp32's, because the script starts from another "
                    "loss in each run. Seed all its random generators."
                )
            for trial in self._likely_trials(seen, short)[: reruns.lanes - 1]:
                reruns.start_early(*trial)
            core = self._loop.explain_watched(report.evidence, reruns.trial, progress, on_known)
        core.notes = [*core.notes, *notes, *self._proposer.notes]
        return core

    def _likely_trials(
        self, seen: diagnosis.Explanation, steps: int
    ) -> list[tuple[Settings, int, bool]]:
        """With their steps, and whether they are watched. A wrong guess only wastes time."""
        written = self._written
        if written.precision != "fp16" or seen.first_fault is None:
            return []
        trials = []
        if self._loop.most_steps is None and self._report.is_training:
            trials.append((Settings(written.gpu, "fp32", "off"), self._loop.steps, False))
        if written.gpu.capability >= (8, 0):
            for patch in self._proposer.propose(diagnosis.Wish("bf16"))[:1]:
                trials.append((dataclasses.replace(written, patch=patch.id), steps, True))
        return trials

    def _steps_to_rerun(self, seen: diagnosis.Explanation) -> int:
        """Well past a fault, so that a fix which only puts it off does not pass."""
        trace = self._report.evidence.trace
        done = len(trace)
        if seen.first_fault is None and seen.error is None:
            return done
        failed_at = seen.first_fault.step - self._loop.first_step if seen.first_fault else done
        # A harmless overflow may come long before the one that ends the run.
        failed_at = max(failed_at, trace.first_bad_step() or 0)
        enough = max(DEFAULT_STEPS, 2 * (failed_at + 1), done if seen.error else 0)
        return min(enough, max(done, self._rerunner.plan.steps or enough))


def _obstacle(
    first: diagnosis.Trial, again: diagnosis.Trial, seen: diagnosis.Explanation
) -> str | None:
    """A fix proves nothing in a rerun that would not have failed without it."""
    if again.trace.error and not first.trace.error:
        return f"a rerun of the unchanged script threw {again.trace.error}"
    sound_again = again.trace.is_sound()
    if (seen.outcome != "healthy" or seen.first_fault) and sound_again and not again.has_fault:
        return (
            "a rerun of the unchanged script did not fail. It may be unseeded, or read standard "
            "input"
        )
    if seen.findings and not (again.has_findings or first.broke_down):
        return "a rerun of the unchanged script had no finding"
    if first.trace and not again.trace and not again.trace.error:
        return "a rerun of the unchanged script did not train"
    return None
