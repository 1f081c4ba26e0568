"""The reasons for a recording. The core decides when they apply, and the user which count."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch.optim import Optimizer

from amp_regress._core.recording import Trigger
from amp_regress._recording.meter import StepRecord
from amp_regress._recording.ranks import Ranks
from amp_regress._recording.warner import Warner

OnSpike = Literal["record", "stop", "ignore"]
SAVED = "saved"
"""Stands for a trigger in a recording that `Recorder.save` made."""
SPIKES = (Trigger.grad_spike, Trigger.loss_spike)
FAILURES = (Trigger.scale_collapse, Trigger.nonfinite_grads, Trigger.nonfinite_loss)

TRIGGER_WORDS = {
    SAVED: "a call of save()",
    "grad_spike": "a spike of the gradient norm",
    "loss_spike": "a spike of the loss",
    "custom": "a hit of your own trigger",
    "scale_collapse": "a collapsing loss scale",
    "nonfinite_grads": "non-finite gradients about to be applied",
    "nonfinite_loss": "a non-finite loss",
}


@dataclass
class Alarms:
    ranks: Ranks
    warner: Warner
    stop: bool
    on_spike: OnSpike
    custom: Callable[[StepRecord], object] | None
    worst: dict[Optimizer, Trigger] = field(default_factory=dict)
    """For each optimiser, its worst trigger since it last applied a sound update."""

    def wanted(self, trigger: Trigger, record: StepRecord, reached_update: bool) -> Trigger:
        if trigger in SPIKES and self.on_spike == "ignore":
            trigger = Trigger.none
        if not reached_update:  # The gradients may be incomplete, and no scaler has skipped.
            needs_update = trigger in (Trigger.scale_collapse, Trigger.grad_spike)
            return Trigger.none if needs_update else trigger
        try:
            if self.custom is not None and self.custom(record):
                return max(trigger, Trigger.custom)
        except Exception as error:
            self.warner.once("custom", f"your trigger raised {type(error).__name__}: {error}")
        return trigger

    def is_news(self, optimizer: Optimizer, trigger: Trigger, skipped: bool) -> bool:
        """Call it once for each update. The steps after a failure hold only its consequences."""
        worst = max(self.worst.values(), default=Trigger.none)
        if trigger in FAILURES or (trigger != Trigger.none and worst not in FAILURES):
            self.worst[optimizer] = trigger
        elif not skipped:
            self.worst.pop(optimizer, None)
        if trigger == Trigger.none or worst in FAILURES:
            return False
        return trigger in FAILURES or worst == Trigger.none

    def agree(self, own: Trigger, is_shared: bool, may_stop: bool) -> tuple[list[Trigger], bool]:
        """Each rank's trigger, and whether to stop."""
        votes = self.ranks.alone(4 * int(own) + 2 * (self.on_spike == "stop") + bool(self.stop))
        obstacle = "this rank left the step early" if self.ranks.count > 1 else None
        if is_shared:
            with self.warner.harmless("hear from the other ranks"):
                votes = self.ranks.gather(votes[self.ranks.rank])
                obstacle = self.ranks.obstacle()
        triggers = [Trigger(vote // 4) for vote in votes]
        stop_bit = 2 if max(triggers) in SPIKES else 1
        stop = may_stop and max(triggers) != Trigger.none and any(vote & stop_bit for vote in votes)
        if stop and obstacle:
            self.warner.once("stop", f"stopping could leave other ranks waiting, since {obstacle}")
        return triggers, stop and not obstacle
