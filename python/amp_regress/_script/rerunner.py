"""Reruns the command, each time from the files as the first run found them."""

import contextlib
import dataclasses
import os
import pickle
import re
import shlex
import shutil
import socket
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from amp_regress._patches.patch import Patch
from amp_regress._script import sandbox
from amp_regress._script.coverage import ended_with
from amp_regress._script.mailbox import VARIABLE, Mailbox, Plan
from amp_regress._script.meanwhile import Progress
from amp_regress._script.options import Command
from amp_regress._script.processes.server import Server
from amp_regress._script.report import Process, Report, Request, Result
from amp_regress._script.runs import SECONDS_BETWEEN_LOOKS, Run, Workspace

# Once one rank has broken down, the others may wait for it for ever.
_SECONDS_FOR_OTHER_RANKS = 2


@dataclass
class Rerunner:
    """The fields are the first run's."""

    workspace: Workspace
    plan: Plan
    command: Command
    box: sandbox.Sandbox | None
    mailboxes: list[Path]
    """One for each copy of the check that a launcher around it has started."""
    is_cancelled: threading.Event = field(default_factory=threading.Event)

    @contextlib.contextmanager
    def with_imports_of(self, process: Process | None) -> Iterator[None]:
        if process is None:
            yield
            return
        ours = (VARIABLE, "AMP_REGRESS_SANDBOX")
        environment = {k: v for k, v in process.environment.items() if not k.startswith(ours)}
        folder = self.workspace.shared / self.workspace.new_name()
        # A library may start CUDA as it loads, and no forked process could use the real GPU then.
        imports = process.slow_imports if self.plan.profile else []
        with Server(folder, process.python, environment, imports, self.plan.profile) as server:
            while server.is_starting:
                time.sleep(SECONDS_BETWEEN_LOOKS)
            self.plan = dataclasses.replace(self.plan, server=server.address)
            yield

    def run(self, request: Request, patch: Patch, ranks: int, seconds: float) -> list[Result]:
        """One for each rank that came to an end, and first that of the request's rank."""
        name = self.workspace.new_name()
        found = self.box if self.box and self.box.writes else self.box and self.box.start_from
        folder, shared = self.workspace.folder / name, self.workspace.shared
        box = sandbox.Sandbox(folder, shared, start_from=found, is_rerun=True)
        copies = _copies_of_configs(patch, shared / f"{name}.files")
        plan = dataclasses.replace(
            self.plan,
            record=None,
            is_private=True,
            first_runs=tuple(self.mailboxes),
            trial=pickle.dumps(dataclasses.replace(request, is_edited=patch != Patch())),
            edited_files=tuple(each for each in patch.files if each.is_python),
            edited_configs=tuple(copies.items()),
        )
        command = self._command_with(patch, copies)
        log = shared / f"{name}.log"
        try:
            with (
                log.open("wb") as stream,
                Run(Mailbox(shared / name), plan, command, box, self._variables(), stream) as run,
            ):
                if reports := self._wait(run, request, ranks, seconds):
                    reports.sort(key=lambda each: each.rank != request.rank)
                    return [each.result for each in reports]
                seen, is_over = run.seen(), run.has_exited
            reasons = [f"{x.type}: {x.text}" for x in seen.endings if not x.is_launchers]
            reasons += [each.text for each in seen.gaps if each.is_fatal]
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            if not is_over and not reasons:
                return [Result.without_steps(f"no end after {seconds:.0f} seconds")]
            reasons.append(f"the command {ended_with(seen.status)}: {last_line}")
            return [Result.without_steps(reasons[0] if seen.status or reasons[1:] else None)]
        finally:
            box.remove()
            shutil.rmtree(shared / name, ignore_errors=True)

    def _command_with(self, patch: Patch, copies: dict[str, Path]) -> Command:
        """No Python reads a shell script, so the command has to name its patched copy."""
        words = list(patch.words or self.command.words)
        for index, word in enumerate(words):
            option, sign, name = word.rpartition("=")
            if name.endswith(".sh") and (copy := copies.get(os.path.realpath(name))):
                words[index] = f"{option}{sign}{_under_its_own_name(copy, name)}"
        return dataclasses.replace(self.command, words=tuple(words))

    def _wait(self, run: Run, request: Request, ranks: int, seconds: float) -> list[Report]:
        deadline = time.monotonic() + seconds
        progress = Progress(run.mailbox, request.steps, sys.stderr)
        while True:
            if threading.current_thread() is threading.main_thread():
                progress.look()
            is_over = time.monotonic() > deadline or self.is_cancelled.is_set() or run.is_over()
            reports = [x for x in run.reports() if x.stage == request.stage and x.is_final]
            if is_over or len(reports) >= ranks:
                return reports
            if any(each.result.trial.broke_down for each in reports):
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_OTHER_RANKS)
            time.sleep(SECONDS_BETWEEN_LOOKS)

    def _variables(self) -> list[dict[str, str]]:
        """The store of a launcher around the check still has the first run's addresses."""
        if "TORCHELASTIC_USE_AGENT_STORE" not in os.environ:
            return [{}]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        store = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "TORCHELASTIC_USE_AGENT_STORE": "",
        }
        return [store | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(len(self.mailboxes))]


def _copies_of_configs(patch: Patch, folder: Path) -> dict[str, Path]:
    copies = {}
    for number, file in enumerate(each for each in patch.files if not each.is_python):
        copy = copies[file.path] = folder / str(number) / Path(file.path).name
        copy.parent.mkdir(parents=True)
        copy.write_bytes(file.text.encode())
        shutil.copymode(file.path, copy)
    return copies


def _under_its_own_name(copy: Path, name: str) -> Path:
    """A script that runs `copy` with `name` as its $0, from which many find their folder."""
    text = copy.read_bytes().decode()
    copy.write_bytes(re.sub(r"BASH_SOURCE(\[0\])?", "0", text).encode())
    shebang = text.partition("\n")[0] if text.startswith("#!") else ""
    flags = re.findall(r"sh\s+(-\w.*)", shebang)
    command = shlex.join([*"".join(flags).split(), "-c", f". {shlex.quote(str(copy))}", name])
    starter = Path(shutil.copy(copy, copy.with_name(f"start_{copy.name}")))
    starter.write_text(f'{shebang}\nexec "$(readlink /proc/$$/exe)" {command} "$@"\n')
    return starter
