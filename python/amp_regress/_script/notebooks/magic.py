"""`%%amp_regress`: checks a cell as it runs in the notebook's own process."""

import argparse
import functools
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from IPython.core.error import UsageError

from amp_regress._core import diagnosis
from amp_regress._emulation import stand_ins
from amp_regress._emulation.context import emulate
from amp_regress._observe.allow import allow_rules
from amp_regress._observe.line_values import LineValues
from amp_regress._patches.cells import remember
from amp_regress._rerun.settings import DEFAULT_GPU
from amp_regress._script.check import first_explanation
from amp_regress._script.inside.endings import StepsDone, ending_of
from amp_regress._script.inside.followed_thread import FollowedThread
from amp_regress._script.inside.refusals import Refusals, refusal_in, uncaught
from amp_regress._script.mailbox import Gap, Mailbox, Plan
from amp_regress._script.options import Command, step_count
from amp_regress._script.runs import Seen


@dataclass(frozen=True, repr=False)
class CellVerdict:
    """The value of a checked cell."""

    _core: diagnosis.Explanation

    @property
    def ok(self) -> bool:
        return self._core.ok

    def to_json(self) -> str:
        return self._core.json()

    def __repr__(self) -> str:
        return str(self._core).rstrip("\n")

    def _repr_html_(self) -> str:
        return self._core.summary_html()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


def register(shell: Any) -> None:
    def amp_regress(line: str, cell: str) -> CellVerdict:
        """%%amp_regress [--emulate GPU] [--steps N] [--allow RULE]

        Runs the cell, and checks it as `amp_regress check` checks a command. The cell really runs:
        it trains your model, and writes its files. Interrupt it for the verdict so far.
        """
        return check_cell(shell, line, cell)

    shell.register_magic_function(amp_regress, "cell")


def check_cell(shell: Any, line: str, cell: str) -> CellVerdict:
    plan = _plan_of(line)
    name = f"<cell-{shell.displayhook.prompt_count}>"
    remember(name, f"%%amp_regress {line}\n{cell}")
    ahead = 1 + cell[: len(cell) - len(cell.lstrip())].count("\n")
    code = compile("\n" * ahead + shell.transform_cell(cell), name, "exec", dont_inherit=True)
    refusals, known_stand_ins = _refusals(), stand_ins.used()
    list(refusals.caught(False))  # Those of earlier cells.
    error: BaseException | None = None
    with tempfile.TemporaryDirectory() as folder:
        mailbox = Mailbox(Path(folder))
        mailbox.open(plan)
        followed = FollowedThread(mailbox, plan, {}, LineValues(), lambda: None, _stop)
        try:
            exec(code, shell.user_global_ns, shell.user_ns)
        except BaseException as raised:
            error = raised
        try:
            if (refusal := refusal_in(error)) is not None:
                refusals.forget(refusal)
            gaps = [uncaught(refusal)] if refusal else []
            gaps += refusals.caught(followed.is_inside_a_step)
            gaps += (Gap(x, False) for x in stand_ins.used() if x not in known_stand_ins)
            ending = None if refusal else ending_of(error)
            followed.finish(ending, is_cut_short=bool(refusal))
        finally:
            followed.close()
        seen = Seen(list(mailbox.read("reports").values()), [ending] if ending else [], gaps)
    seen.status = int(ending is not None)
    was_interrupted = isinstance(error, KeyboardInterrupt)
    verdict = CellVerdict(first_explanation(Command(("cell",)), plan, seen, was_interrupted)[0])
    if error is not None and (ending or refusal or was_interrupted):
        # "Run All" has to stop here, as it would without the check.
        shell.display_pub.publish(*shell.display_formatter.format(verdict))
        raise error
    return verdict


def _plan_of(line: str) -> Plan:
    parser = _Parser(prog="%%amp_regress", add_help=False, allow_abbrev=False)
    parser.add_argument("--emulate", metavar="GPU")
    parser.add_argument("--steps", type=step_count, metavar="N")
    parser.add_argument("--allow", action="append", metavar="RULE")
    try:
        given = parser.parse_args(shlex.split(line, comments=False))
        name = given.emulate or (None if torch.cuda.device_count() > 0 else DEFAULT_GPU)
        profile = name and emulate(name).gpu.profile
        # A cell has another number each time that it runs.
        rules = [re.sub(r"<cell-\d+>", "<cell-*>", each) for each in allow_rules(given.allow)]
        return Plan(profile, given.steps, rules, is_private=False, is_cell=True)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _stop(followed: FollowedThread) -> NoReturn:
    followed.finish(None, reached_limit=True)
    raise StepsDone


@functools.cache
def _refusals() -> Refusals:
    return Refusals()
