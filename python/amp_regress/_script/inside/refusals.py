"""Keeps track of what the emulator refused, since a script may catch that and go another way."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

from amp_regress._errors import UnsupportedError
from amp_regress._observe.source_lines import owner_of, shown_path
from amp_regress._script.inside.endings import wrap
from amp_regress._script.mailbox import Gap


def refusal_in(error: BaseException | None) -> UnsupportedError | None:
    """A library may have wrapped it in an error of its own."""
    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, UnsupportedError):
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return error if isinstance(error, UnsupportedError) else None


def uncaught(refusal: UnsupportedError) -> Gap:
    return Gap(
        f"the script cannot be checked here{_place_of(refusal)}: {refusal}", True, is_fatal=True
    )


class Refusals:
    def __init__(self) -> None:
        self._raised: dict[str, UnsupportedError] = {}
        wrap(UnsupportedError, "__init__", self._note)

    def forget(self, refusal: UnsupportedError) -> None:
        self._raised.pop(str(refusal), None)

    def caught(self, ended_a_step: bool) -> Iterator[Gap]:
        """Those since the last call. A library that asks what the GPU can do hides no training."""
        while self._raised:
            _, refusal = self._raised.popitem()
            if refusal.__traceback__ is None:
                continue
            catcher = owner_of(refusal.__traceback__.tb_frame.f_code.co_filename)
            who = "the script" if catcher == "user" else "a library"
            text = (
                f"{who} caught a refusal{_place_of(refusal)}, and took another path than on a GPU"
            )
            yield Gap(f"{text}: {refusal}", catcher == "user" or ended_a_step)

    def _note(self, original: Callable[..., None], refusal: UnsupportedError, *args: Any) -> None:
        original(refusal, *args)
        self._raised[str(refusal)] = refusal


def _place_of(refusal: UnsupportedError) -> str:
    walk = traceback.walk_tb(refusal.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in walk]
    shown = [each for each in lines if owner_of(each[0]) != "hidden"]
    return f" at {shown_path(shown[-1][0])}:{shown[-1][1]}" if shown else ""
