"""What `--trace-ops` and `--golden` do around the command's run."""

import os
from collections.abc import Sequence
from pathlib import Path

from amp_regress._core import comparing, diagnosis
from amp_regress._observe.source_lines import shown_path
from amp_regress._script import coverage
from amp_regress._script.options import EXIT_BAD_CALL, EXIT_INTERRUPTED, BadCall, Options
from amp_regress._script.report import Report, trace_name
from amp_regress._script.runs import Seen
from amp_regress._script.verdict import say

_FIRST_LINE = b"amp_regress run trace 1"
_FILES_OF_A_COMPARISON = ("diff.json", "diff.html", "junit.xml")


def prepare(options: Options) -> None:
    """Before the run, so that a bad golden costs no time, and no old trace passes for a new."""
    try:
        if options.out and _is_replaceable(options.out, is_needed=options.trace_ops):
            (options.out / comparing.RUN_FILE).unlink(missing_ok=True)
        for name in _FILES_OF_A_COMPARISON if options.golden and not options.accept else ():
            if options.out:
                (options.out / name).unlink(missing_ok=True)
        if options.golden and options.accept:
            options.golden.mkdir(parents=True, exist_ok=True)
            if not os.access(options.golden, os.W_OK):
                raise BadCall(f"--golden {options.golden}: this folder is not writable")
            _is_replaceable(options.golden, is_needed=True)
    except OSError as error:
        raise BadCall(f"{error.filename}: {error.strerror}") from None
    if options.golden and not options.accept:
        if not os.path.lexists(file := options.golden / comparing.RUN_FILE):
            raise BadCall(f"{file}: there is no golden yet; add --accept to record it")
        comparing.StoredRun.in_folder(os.fsencode(options.golden))


def conclude(
    options: Options, seen: Seen, mailboxes: Sequence[Path], explanation: diagnosis.Explanation
) -> int:
    """Returns the check's exit status."""
    status = explanation.status
    if not options.trace_ops and not options.golden:
        return status
    content, is_whole = _joined(seen, mailboxes, explanation)
    run = comparing.StoredRun(content, "this run")
    if options.trace_ops and options.out and run.step_count:
        comparing.write_run(os.fsencode(options.out), content)
    if status == EXIT_INTERRUPTED:
        return status
    if not run.step_count or not is_whole:
        what = "only some steps were" if run.step_count else "no step was"
        say(f"amp_regress: {what} traced" + ", so the golden was left alone" * bool(options.golden))
        return status or EXIT_BAD_CALL
    if options.golden is None:
        return status
    name = _shown(options.golden)
    if options.accept:
        if explanation.error or status == EXIT_BAD_CALL:
            say(f"amp_regress: {name} was left alone, since the run failed or was not seen")
        else:
            comparing.write_run(os.fsencode(options.golden), golden := run.golden())
            size = f"{run.step_count} steps, {len(golden) / 1000:.0f} kB"
            say(f"amp_regress: recorded the golden in {name} ({size})")
        return status
    golden_run = comparing.StoredRun.in_folder(os.fsencode(options.golden))
    diff = comparing.compare_runs(name, golden_run, "this run", run, True)
    if options.out:
        diff.write(os.fsencode(options.out), True)
    say(f"\namp_regress: against the golden, {diff.text().decode(errors='replace')}".rstrip())
    if not diff.fails(True):
        return status
    say("\nIf that is intended, run it again with --accept.")
    return 1


def _is_replaceable(folder: Path, is_needed: bool) -> bool:
    """A file of that name may be the user's own, or a later release's."""
    if not (file := folder / comparing.RUN_FILE).exists():
        return True
    with file.open("rb") as stream:
        first_line = stream.readline(100)
    is_ours = not first_line or first_line.rstrip() == _FIRST_LINE
    if is_needed and not is_ours:
        raise BadCall(f"{file}: this release did not write that, and will not replace it")
    return is_ours


def _joined(
    seen: Seen, mailboxes: Sequence[Path], explanation: diagnosis.Explanation
) -> tuple[bytes, bool]:
    """Also whether it has all the steps that the command trained."""
    stages: dict[object, list[Report]] = {}
    for report in coverage.counted(seen):
        ranks = stages.setdefault(report.stage, [])
        if any(each.rank == report.rank for each in ranks):  # Two threads, or two workers.
            ranks = stages.setdefault((report.stage, report.pid), [])
        ranks.append(report)
    files: list[list[bytes]] = []
    gaps, world_size, steps = [], 1, 0
    for ranks in stages.values():
        found = [_files_of(each, mailboxes) for each in sorted(ranks, key=lambda x: x.rank)]
        found = [each for each in found if each]
        files += [each for x in zip(*found, strict=False) if (each := list(x)) not in files]
        world_size = max(world_size, ranks[0].world_size)
        steps += min(len(x.evidence.trace) for x in ranks) * ranks[0].is_training
        if len(found) < ranks[0].world_size:
            gaps.append(f"{ranks[0].world_size - len(found)} ranks whose trace was out of reach")
    gaps += [each.text for each in seen.gaps if each.hides_training]
    error = explanation.error
    content = comparing.joined_run(
        files,
        {"ranks": str(world_size)},
        gaps,
        ": ".join(filter(None, [error.type, error.text.partition("\n")[0]])) if error else "",
        explanation.interrupted or any(each.reached_limit for each in seen.reports),
    )
    return content, comparing.StoredRun(content, "this run").step_count >= steps


def _files_of(report: Report, mailboxes: Sequence[Path]) -> list[bytes]:
    pattern = f"traces/{trace_name(report.pid, report.stage, report.rank)}.*"
    files = [file for folder in dict.fromkeys(mailboxes) for file in folder.glob(pattern)]
    return [os.fsencode(x) for x in sorted(files, key=lambda x: x.stat().st_mtime_ns)]


def _shown(path: Path) -> str:
    return shown_path(str(path)).encode(errors="backslashreplace").decode()
