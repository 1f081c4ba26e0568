"""Words a fix that has no patch in a trainer's own settings, which the core does not know."""

from collections.abc import Mapping
from dataclasses import dataclass

from amp_regress._core import diagnosis


@dataclass(frozen=True)
class Spelling:
    change: str
    """In words, such as "Use bf16"; empty keeps the core's."""
    lines: str
    """Such as `bf16=True`. For a fixed loss scale, `{scale}` stands for one that worked."""


def respell(explanation: diagnosis.Explanation, spellings: Mapping[str, Spelling]) -> None:
    """`spellings` goes by the kind of fix, such as "bf16", or by the name of a remedy."""
    fixes = list(explanation.fixes)
    for fix in fixes:
        if fix.is_intercepted and (spelling := spellings.get(fix.remedy or fix.kind)):
            fix.change, fix.pytorch = spelling.change or fix.change, spelling.lines
            if scales := fix.loss_scales:
                middle = scales[(len(scales) - 1) // 2]
                fix.pytorch = spelling.lines.replace("{scale}", f"{middle:.0f}")
    explanation.fixes = fixes
