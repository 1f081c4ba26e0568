"""Keeps a bug in the reruns from costing the user the answer that was known by then."""

from collections.abc import Callable

from amp_regress._core.diagnosis import Explanation
from amp_regress._observe.source_lines import text_of


class KnownSoFar:
    def __init__(self, tell: Callable[[Explanation], object]) -> None:
        self.latest: Explanation | None = None
        self._tell = tell

    def note(self, so_far: Explanation) -> None:
        self.latest = so_far
        self._tell(so_far)

    def or_else(self, explain: Callable[[], Explanation]) -> Explanation:
        """It raises only if nothing was known."""
        try:
            return explain()
        except Exception as error:
            if self.latest is None:
                raise
            raised = f"{type(error).__name__}: {text_of(error)}"
            self.latest.notes = [*self.latest.notes, f"the reruns ended early, with {raised}"]
            return self.latest
