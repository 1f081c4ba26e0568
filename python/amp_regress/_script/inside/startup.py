"""Follows one Python process of the command. Until that imports PyTorch, this only waits."""

import ctypes
import dataclasses
import os
import shlex
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import amp_regress
from amp_regress._imports import after_import
from amp_regress._script import sandbox
from amp_regress._script.inside import source_edits
from amp_regress._script.inside.endings import Endings, ending_of
from amp_regress._script.inside.main_program import MainProgram, restart_with_edits
from amp_regress._script.mailbox import VARIABLE, Gap, Mailbox
from amp_regress._script.processes.handover import hand_over

if TYPE_CHECKING:
    from amp_regress._script.inside.agent import Agent


def start() -> None:
    """Called by sitecustomize."""
    mailbox = Mailbox(Path(os.environ[VARIABLE]))
    try:
        plan = mailbox.plan()
    except FileNotFoundError:
        return  # A daemon has outlived the check.
    if (program := MainProgram.of_this_process()) is not None:
        if plan.server is not None:
            hand_over(plan.server, program)
        if plan.edited_files:
            restart_with_edits(program)
    follow()


def follow() -> None:
    # The library reports each process that loads PyTorch without having called this.
    getattr(ctypes.CDLL(None), "amp_regress_note_followed", bool)()
    sandbox.join()
    _Process(Mailbox(Path(os.environ[VARIABLE])))


class _Process:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._plan = mailbox, mailbox.plan()
        self._name = mailbox.take_number(f"rank_{os.environ.get('RANK', '').replace('/', '')}")
        self._environment = dict(os.environ)
        self._agent: Agent | None = None
        source_edits.apply_at_import(self._plan.edited_files)
        source_edits.read_from_copies(dict(self._plan.edited_configs))
        self._endings = Endings(self._begin_thread, self._end_thread, self._end, self._is_told)
        after_import("torch", self._start_agent)

    def _start_agent(self, _: ModuleType) -> None:
        try:
            amp_regress.emulate  # noqa: B018  It loads the compiled parts.
            from amp_regress._script.inside.agent import Agent

            self._agent = Agent(self._mailbox, self._plan, self._name, self._environment)
        except Exception as error:
            text = f"`{shlex.join(sys.orig_argv)}` could not be followed: {error}"
            self._mailbox.post("gaps", self._name, Gap(text, hides_training=True))

    def _begin_thread(self) -> None:
        if self._agent is not None:
            self._agent.follow_this_thread()

    def _end_thread(self, error: BaseException | None) -> None:
        if self._agent is not None:
            self._agent.end_this_thread(error)

    def _end(self, error: BaseException | None, is_abrupt: bool) -> None:
        if (ending := ending_of(error)) is not None:
            is_probe = sys.argv[:1] == ["-c"]
            if self._agent is not None and not is_probe and self._agent.has_only_prepared():
                ending = dataclasses.replace(ending, script="".join(sys.argv[:1]))
            self._mailbox.post("endings", f"{os.getpid()}_{time.time_ns()}", ending)
        if self._agent is not None:
            self._agent.end_process(error, is_abrupt)

    def _is_told(self) -> bool:
        """Whether the verdict can say more about a child's failure than its launcher."""
        folders = (self._mailbox.folder / topic for topic in ("endings", "reports"))
        return any(any(folder.iterdir()) for folder in folders)
