"""Works out what of a command's work was not watched. Unseen work is never healthy."""

import signal
from collections.abc import Iterator

from amp_regress._core import diagnosis
from amp_regress._observe.source_lines import raised_at
from amp_regress._script.mailbox import Gap
from amp_regress._script.report import Report
from amp_regress._script.runs import Seen


def counted(seen: Seen) -> list[Report]:
    """Beside work on the GPU, forward passes on the CPU only prepare its data."""
    wanted = [x for x in seen.reports if x.is_on_gpu or x.is_training or x.ending]
    return wanted if any(each.is_on_gpu for each in wanted) else seen.reports


def gaps_in(seen: Seen, chosen: Report | None, was_interrupted: bool) -> list[Gap]:
    return list(dict.fromkeys([*seen.gaps, *_gaps_beside(seen, chosen, was_interrupted)]))


def error_of(seen: Seen, chosen: Report | None) -> diagnosis.RaisedError | None:
    """A process that computed nothing may fail unnoticed, as a probe for a package does."""
    ending = chosen.ending if chosen else None
    if ending is None and seen.status != 0 and not any(each.is_fatal for each in seen.gaps):
        own = [each.ending for each in seen.reports if each.ending]
        others = [each for each in reversed(seen.endings) if not each.is_launchers]
        if (ending := next(iter(own + others), None)) is None:
            return diagnosis.RaisedError("", f"the command {ended_with(seen.status)}", None, None)
    return raised_at(ending.type, ending.text, ending.lines) if ending else None


def ended_with(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def ranks_of(seen: Seen, chosen: Report) -> list[Report]:
    ranks = {each.rank: each for each in seen.reports if each.stage == chosen.stage}
    return list(ranks.values())


def _gaps_beside(seen: Seen, chosen: Report | None, was_interrupted: bool) -> Iterator[Gap]:
    reports = counted(seen)
    is_training = any(each.is_training for each in reports)
    for ending in seen.endings if seen.status == 0 else ():
        if ending.script is not None and not ending.is_launchers:
            error = f"{ending.type}: {ending.text}"
            yield Gap(f"{ending.script} ended with {error}, before it computed anything", True)
    for report in reports:
        is_known = report.is_final or len(report.evidence.trace) > 0
        is_alone = report.is_training or not any(each.is_on_gpu for each in reports)
        if is_known and is_alone and not report.is_on_gpu:
            yield Gap(
                "the script computed on the CPU, where a GPU's precision plays no part. Have it "
                "use the GPU, as torch.cuda.is_available() offers",
                True,
            )
        if report.gap is not None and not is_training:
            yield report.gap
        if not report.is_final:
            who = "a process was killed" if report.stage.is_main_thread else "a thread still ran"
            text = (
                f"{who} after {len(report.evidence.trace)} or more steps, and told of no later one"
            )
            is_excused = was_interrupted or report.pid in seen.ended_by_us
            yield Gap(text, report.is_training and report.stage.is_main_thread and not is_excused)
    if chosen is not None and (count := len(ranks_of(seen, chosen))) < chosen.world_size:
        yield Gap(f"only {count} of the job's {chosen.world_size} ranks were watched", False)
