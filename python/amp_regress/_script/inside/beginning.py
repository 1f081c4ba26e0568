"""A script need not seed itself, so a rerun's process starts from its first run's random state."""

import random

import numpy as np
import torch

from amp_regress._script.mailbox import Mailbox, Plan


def begin_alike(mailbox: Mailbox, plan: Plan, process: str) -> None:
    if not plan.first_runs:
        states = torch.initial_seed(), random.getstate(), np.random.get_state()
        mailbox.post("beginnings", process, states)
    for folder in plan.first_runs:
        if stored := Mailbox(folder).read("beginnings").get(process):
            torch.manual_seed(stored[0])
            random.setstate(stored[1])
            np.random.set_state(stored[2])
