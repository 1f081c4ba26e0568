"""Attention by hand, which Inductor replaces by the fused kernel if it fits one of its patterns.

That kernel keeps the scores in fp32. Whether a product is the start of a pattern shows only a few
ops later, so its scores are fp32 at first, and are computed again if the pattern breaks off.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_regress._compiled import places
from amp_regress._compiled.op_kinds import base_name, is_in_place
from amp_regress._torch.compiler import has_attention_pattern
from amp_regress._torch.dispatch import Op, tensors_in

# What may stand between the product and the softmax in torch/_inductor/fx_passes/fuse_attention.py.
# "heads" has the query straight from `permute(0, 2, 1, 3)`, and "plain" needs no copy of it.
_PATTERNS = {
    "plain": {"", "div", "mul", "div add", "add"},
    "heads": {"", "div", "div add", "add"},
}
if has_attention_pattern(28):
    _PATTERNS["heads"].add("mul")
if has_attention_pattern(31):
    _PATTERNS["heads"].add("mul add")


def _step_of(op: Op, args: Any) -> str | None:
    """The op's word in a pattern: "" for one that may stand anywhere, and None for no part."""
    name = base_name(op)
    if name in ("div", "mul"):
        return None if isinstance(args[1], Tensor) else name
    if name == "add":
        return name if isinstance(args[1], Tensor) and args[1].ndim > 0 else None
    if name == "_softmax":
        return "softmax" if args[1] in (-1, args[0].ndim - 1) else None
    return {"_to_copy": "", "clone": "", "native_dropout": "dropout"}.get(name)


@dataclasses.dataclass
class Attention:
    """The ops since a 16-bit `bmm`, for as long as they may yet be a pattern."""

    patterns: set[str]
    tensors: list[Tensor]
    """The scores, and each op's result."""
    round_scores: Callable[[], object]
    words: list[str] = dataclasses.field(default_factory=list)
    repeats: list[Callable[[], object]] = dataclasses.field(default_factory=list)

    @staticmethod
    def patterns_for(query: str | None) -> set[str]:
        return _PATTERNS.get(query or "", set())

    def concerns(self, tensors: list[Tensor]) -> bool:
        memory = {each.untyped_storage() for each in self.tensors}
        return any(each.untyped_storage() in memory for each in tensors)

    def _is_latest(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() is self.tensors[-1].untyped_storage()

    def takes(self, op: Op, args: Any) -> bool:
        """Whether the op is the next of a pattern, and if so notes it."""
        if not (args and isinstance(args[0], Tensor) and self._is_latest(args[0])):
            return False
        word = _step_of(op, args)
        if word is None or self.concerns(list(tensors_in(args[1:]))):
            return False
        words = " ".join([*self.words, word]).split()
        whole = (f"{pattern} softmax dropout".split() for pattern in self.patterns)
        if not any(each[: len(words)] == words for each in whole):
            return False
        self.words = words
        return True

    def ends_with(self, op: Op, args: Any) -> bool:
        return (
            op is torch.ops.aten.bmm.default
            and "softmax" in self.words
            and self._is_latest(args[0])
        )

    def note(self, op: Op, args: Any, kwargs: dict[str, Any], wide: Any, result: Any) -> None:
        """`args` and `wide` are the op's operands and results in fp32."""

        def repeat() -> None:
            if base_name(op) == "native_dropout":  # With the same mask.
                torch.mul(args[0] * wide[1], 1 / (1 - args[1]) if args[1] < 1 else 0, out=wide[0])
            elif is_in_place(op):
                op(*args, **kwargs)
            else:
                wide.copy_(op(*args, **kwargs))

        self.repeats.append(functools.partial(places.run_at, places.here(), repeat))
        self.tensors.append(next(tensors_in(result)))

    def break_off(self) -> None:
        self.round_scores()
        for repeat in self.repeats:
            repeat()
