"""Checks the command once for each GPU that was asked for. A list ends with one row for each."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from amp_regress._emulation.context import emulate, emulated_gpus
from amp_regress._observe.allow import allow_rules
from amp_regress._observe.source_lines import shown_path
from amp_regress._rerun.settings import DEFAULT_GPU
from amp_regress._script import output, sandbox, traces
from amp_regress._script.check import Check
from amp_regress._script.inside.replay import ScriptReplay
from amp_regress._script.mailbox import Plan
from amp_regress._script.options import EXIT_INTERRUPTED, Options
from amp_regress._script.ranks import Ranks
from amp_regress._script.runs import Workspace
from amp_regress._script.verdict import Verdict, say


def check_on_each(options: Options, server: Path | None) -> int:
    allow = allow_rules(options.allow, options.command.project_folder)
    profiles, ranks = _profiles(options), Ranks()
    each_options = [_in_folder_of(x, options) if profiles[1:] else options for x in profiles]
    output.prepare(each.out for each in each_options if each.out)
    for own in each_options:
        traces.prepare(own)
    is_real_training = profiles == [None] and not (options.steps or options.explain)
    rows, statuses = [], []
    with _workspace(ranks) as (workspace, boxes):
        for number, profile in enumerate(profiles):
            writes = number == 0 and (options.write or is_real_training)
            box = None
            if not writes or options.explain or profiles[1:]:
                found = boxes[0] if boxes and boxes[0].writes else None
                folder = workspace.folder / f"first_{number}"
                boxes.append(box := sandbox.Sandbox(folder, workspace.shared, writes, found))
            plan = Plan(
                profile,
                options.steps,
                allow,
                options.record,
                options.recording,
                is_private=not writes,
                server=server,
                traces_ops=options.trace_ops or options.golden is not None,
                has_stages=options.command.has_stages,
            )
            ranks.topics = f"{number}/"
            status, verdict = Check(each_options[number], plan, workspace, box, ranks).status()
            rows += [f"  {f'emulated {profile}':<18} {_row(verdict)}"] if verdict else []
            statuses.append(status)
            if status == EXIT_INTERRUPTED:
                break
    if profiles[1:] and rows:
        say("\n".join([f"\namp_regress: {options.command.name} on {len(rows)} GPUs", *rows]))
    # An interruption counts most, and then a fault, which is more than a run that was not seen.
    return max(statuses, key=[0, 2, 1, EXIT_INTERRUPTED].index)


def _in_folder_of(profile: str | None, options: Options) -> Options:
    out, golden = (each and each / str(profile) for each in (options.out, options.golden))
    return dataclasses.replace(options, out=out, golden=golden)


@contextlib.contextmanager
def _workspace(ranks: Ranks) -> Iterator[tuple[Workspace, list[sandbox.Sandbox]]]:
    """The ranks of one machine have to see each other's files."""
    is_shared = ranks.can_meet and ranks.is_on_one_machine
    is_owner = ranks.rank == 0 or not is_shared
    folder = sandbox.check_folder() if is_owner else None
    folder = ranks.share("folder", folder) if is_shared else folder
    assert folder is not None
    boxes: list[sandbox.Sandbox] = []
    try:
        yield Workspace(folder, f"rank_{ranks.rank}_run_"), boxes
    finally:
        for box in boxes if is_owner else ():
            box.remove()
        if is_owner:
            shutil.rmtree(folder, ignore_errors=True)
    ranks.gather("done", None, has_failed=True)  # torchrun ends all ranks once one has failed.


def _profiles(options: Options) -> Sequence[str | None]:
    """None stands for this machine's GPU."""
    replay = ScriptReplay(options.recording) if options.recording else None
    known = [str(gpu.profile) for gpu in emulated_gpus()]
    asked = [each for name in options.gpus for each in (known if name == "all" else [name])]
    if not asked and torch.cuda.device_count() > 0:
        return [None]
    names = asked or [(replay.profile if replay else None) or DEFAULT_GPU]
    return list(dict.fromkeys(emulate(name).gpu.profile for name in names))


def _row(verdict: Verdict) -> str:
    explanation = verdict.explanation
    found = explanation.first_fault or next(iter(explanation.findings), None)
    outcome = explanation.outcome if explanation.status in (0, 1) else None
    parts = [found.kind if found and outcome == "healthy" else outcome or "not checked"]
    if (place := found or explanation.error) and place.file:
        parts.append(f"at {shown_path(place.file)}:{place.line}")
    if found:
        parts.append(f"({', '.join(filter(None, [found.module, found.op]))})")
    if explanation.fixes:
        parts.append(f"Fix: {explanation.fixes[0].change}")
    return "  ".join(parts)
