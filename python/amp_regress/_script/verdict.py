"""The few lines that `amp_regress python` ends with."""

from dataclasses import dataclass

from amp_regress._core import diagnosis
from amp_regress._rerun.settings import Settings


@dataclass(frozen=True)
class Verdict:
    explanation: diagnosis.Explanation
    settings: Settings
    is_training: bool
    ranks: int
    was_interrupted: bool
    reproduced: bool | None
    """Whether what a recording shows came again; None without one."""

    @property
    def ok(self) -> bool:
        explanation = self.explanation
        found = explanation.first_fault or explanation.findings or self.reproduced
        return explanation.outcome == "healthy" and not found

    @property
    def words(self) -> str:
        outcome = self.explanation.outcome
        if outcome == "nonfinite_loss" and not self.is_training:
            return "the model's output is not finite"
        if self.ok:
            return "interrupted, with no fault so far" if self.was_interrupted else "healthy"
        if outcome == "error":
            return "the script failed"
        if outcome == "healthy" and not (self.explanation.first_fault or self.explanation.findings):
            return "the recorded spike came again"
        return self.explanation.verdict

    @property
    def heading(self) -> str:
        count, gpu = self.explanation.steps, self.settings.gpu
        one, many = ("step", "steps") if self.is_training else ("forward pass", "forward passes")
        place = f"{'an emulated' if gpu.emulated else 'the'} {gpu.name}"
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        if count == 0:
            return f"{self.words} before its first step (on {place}{ranks})"
        length = f"{count} {one if count == 1 else many}"
        return f"{self.words} ({length} in {self.settings.precision} on {place}{ranks})"

    def text(self, suggests_explain: bool, in_detail: bool = False) -> str:
        text = f"amp_regress: {self.heading}\n{self.explanation.summary(in_detail)}"
        if suggests_explain and not self.ok:
            text += "\nAdd --explain for the cause and a verified fix."
        elif suggests_explain and self.is_training and self.settings.precision != "fp32":
            text += "\nAdd --explain to compare the loss with fp32's as well."
        return text.rstrip("\n")
