"""Tells the check how far a thread has come, for its line of progress."""

import os
import threading
import time

import torch

from amp_regress._observe.events import Listener
from amp_regress._script.inside.steps import ScriptSteps
from amp_regress._script.mailbox import Mailbox, Position

_SECONDS_BETWEEN_POSTS = 1


class PositionFeed(Listener):
    def __init__(self, mailbox: Mailbox, steps: ScriptSteps) -> None:
        self._mailbox, self._steps = mailbox, steps
        self._began: float | None = None
        self._step_began = self._next_post = 0.0
        self._count = 0
        self._is_in_backward = False

    def on_module(self, name: str) -> None:
        # Activation checkpointing calls modules during the backward pass.
        self._post(f"the backward pass of {name}" if self._is_in_backward else name)

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        self._is_in_backward = True
        self._post("the backward pass", is_turn=True)

    def after_backward(self) -> None:
        self._is_in_backward = False

    def on_step_end(self) -> None:
        self._post("", is_turn=True)

    def _post(self, place: str, is_turn: bool = False) -> None:
        """No other event need follow a turn for long, so in a slow step it is always told."""
        now, count = time.monotonic(), self._steps.count
        if self._began is None or count < self._count:  # Training has followed an evaluation.
            self._began = self._step_began = now
        is_due = now >= self._next_post or (
            is_turn and now >= self._step_began + _SECONDS_BETWEEN_POSTS
        )
        if count != self._count:
            self._count, self._step_began = count, now
        if is_due:
            self._next_post = now + _SECONDS_BETWEEN_POSTS
            is_training = self._steps.is_training
            position = Position(count, is_training, place, self._began, self._step_began, now)
            self._mailbox.post("positions", f"{os.getpid()}_{threading.get_ident()}", position)
