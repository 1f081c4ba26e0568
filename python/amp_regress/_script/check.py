"""Runs the command on one GPU, and gives the verdict."""

import functools
import sys
import time
from dataclasses import dataclass

from amp_regress._checks.known_so_far import KnownSoFar
from amp_regress._checks.patch_files import how_to_apply
from amp_regress._checks.progress import news_in
from amp_regress._core import diagnosis
from amp_regress._script import coverage, output, sandbox, traces
from amp_regress._script.explanation import Explainer, alone
from amp_regress._script.mailbox import Mailbox, Plan
from amp_regress._script.meanwhile import Meanwhile
from amp_regress._script.options import EXIT_BAD_CALL, BadCall, Command, Options
from amp_regress._script.processes.interrupts import Interrupts
from amp_regress._script.ranks import Ranks
from amp_regress._script.report import Report
from amp_regress._script.rerunner import Rerunner
from amp_regress._script.runs import Run, Seen, Workspace
from amp_regress._script.verdict import Verdict, say, show_progress


@dataclass(frozen=True)
class Check:
    options: Options
    plan: Plan
    workspace: Workspace
    box: sandbox.Sandbox | None
    """None where the run is the user's real training, and nothing follows it."""
    ranks: Ranks

    def status(self) -> tuple[int, Verdict | None]:
        """Under a launcher that started several checks, only the first rank has a verdict."""
        began = time.monotonic()
        mailbox = Mailbox(self.workspace.shared / self.workspace.new_name())
        variables = self.ranks.own_store()
        with (
            Run(mailbox, self.plan, self.options.command, self.box, [variables]) as run,
            Interrupts(run.trees[0]) as interrupts,
        ):
            self._wait(run, interrupts)
            own = run.seen()
        output.publish_recordings(mailbox, self.options.record)
        by_rank = self.ranks.gather("reports", (own, mailbox.folder), has_failed=own.status != 0)
        if self.ranks.rank != min(by_rank):
            return int(self.ranks.share("status", None)), None
        status = EXIT_BAD_CALL
        try:
            seen = sum((each for each, _ in by_rank.values()), Seen())
            folders = [folder for _, folder in by_rank.values()]
            rerunner = Rerunner(self.workspace, self.plan, self.options.command, self.box, folders)
            verdict = self._verdict(seen, rerunner, interrupts.came, time.monotonic() - began)
            status = traces.conclude(self.options, seen, folders, verdict.explanation)
        finally:
            self.ranks.share("status", status)
        return status, verdict

    def _wait(self, run: Run, interrupts: Interrupts) -> None:
        explain = functools.partial(alone, self.options.command, self.plan)
        meanwhile = Meanwhile(run.mailbox, self.plan.steps, explain, sys.stderr)

        def look() -> None:
            interrupts.end_what_ignores_them()
            output.publish_recordings(run.mailbox, self.options.record)
            meanwhile.look(tells_progress=self.ranks.rank == 0)

        run.wait(look)
        meanwhile.take_back_what_is_refuted()

    def _verdict(
        self, seen: Seen, rerunner: Rerunner, was_interrupted: bool, seconds: float
    ) -> Verdict:
        if self.box is not None:
            self.box.save_downloads()
        options = self.options
        explanation, chosen = first_explanation(options.command, self.plan, seen, was_interrupted)
        if chosen and chosen.replay_obstacle and not explanation.error:
            raise BadCall(chosen.replay_obstacle)

        notes = list(chosen.notes) if chosen else []
        can_rerun = explanation.status in (0, 1) and chosen is not None
        if options.explain and can_rerun and chosen is not None:
            if obstacle := self._obstacle_to_reruns(seen, chosen):
                notes.append(f"no fix was tried, because {obstacle}.")
            else:
                found = f"{news}; " if (news := news_in(explanation)) else ""
                say(f"\namp_regress: {found}rerunning the command, on private copies of its files")
                known = KnownSoFar(_show_news)
                known.latest = explanation
                explainer = Explainer(rerunner, chosen, explanation.ranks, seconds)
                try:
                    explanation = known.or_else(
                        lambda: explainer.with_reruns(show_progress, known.note)
                    )
                except KeyboardInterrupt:
                    explanation, was_interrupted = known.latest, True
                _complete(explanation, seen, chosen, was_interrupted)
        explanation.notes = explanation.notes + notes
        verdict = Verdict(explanation, chosen, *output.private_files(self.box, options.out))
        say(f"\n{verdict.text(can_rerun and not options.explain, options.verbose)}")
        if options.out and any(fix.patch for fix in explanation.fixes):
            say(f"\nTo apply the first patch: {how_to_apply(options.out, explanation.fixes)}")
        if options.out and (self.ranks.can_meet or self.ranks.rank == 0 or not explanation.ok):
            output.write(options.out, verdict)
        return verdict

    def _obstacle_to_reruns(self, seen: Seen, chosen: Report) -> str | None:
        is_whole_job = len(coverage.ranks_of(seen, chosen)) >= chosen.world_size
        if not self.ranks.is_on_one_machine or not (is_whole_job or chosen.ending):
            return "--explain needs all ranks on one machine"
        return None


def first_explanation(
    command: Command, plan: Plan, seen: Seen, was_interrupted: bool
) -> tuple[diagnosis.Explanation, Report | None]:
    """What a run shows without reruns, and the report that has the most to say."""
    reports = coverage.counted(seen)
    each_alone = [alone(command, plan, each) for each in reports] or [alone(command, plan, None)]
    explanation = each_alone[index := diagnosis.most_telling(each_alone)]
    chosen = reports[index] if reports else None
    _complete(explanation, seen, chosen, was_interrupted)
    return explanation, chosen


def _complete(
    explanation: diagnosis.Explanation, seen: Seen, chosen: Report | None, was_interrupted: bool
) -> None:
    """Adds what the other processes know to what one of them saw."""
    gaps = coverage.gaps_in(seen, chosen, was_interrupted)
    hiding = sorted((each for each in gaps if each.hides_training), key=lambda x: not x.is_fatal)
    explanation.interrupted = was_interrupted
    explanation.error = coverage.error_of(seen, chosen) if not was_interrupted else None
    explanation.unseen = hiding[0].text if hiding else None
    said = hiding[:1] if explanation.status == EXIT_BAD_CALL else []
    texts = [*explanation.not_checked, *(each.text for each in gaps if each not in said)]
    explanation.not_checked = list(dict.fromkeys(texts))
    if chosen is not None:
        explanation.is_training = chosen.is_training
        if chosen.spike_recurs is not None:
            explanation.reproduced = chosen.spike_recurs
        explanation.ranks = len(coverage.ranks_of(seen, chosen))
    explanation.is_command = True


def _show_news(so_far: diagnosis.Explanation) -> None:
    if so_far.cause != "none":
        say(f"amp_regress: {news_in(so_far)}")
