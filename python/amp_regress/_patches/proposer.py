"""Answers the core's wishes with patches, and remembers what their reruns have shown."""

import shlex

from amp_regress._core import diagnosis
from amp_regress._observe.line_values import LineValues
from amp_regress._patches.patch import Patch
from amp_regress._patches.program import Program


class Proposer:
    def __init__(self, program: Program) -> None:
        self.notes: list[str] = []
        """Why there are fewer patches than there might be."""
        self._program = program
        self._patches = [Patch()]
        self._values: dict[int, LineValues] = {}

    def __getitem__(self, number: int) -> Patch:
        """Number 0 changes nothing."""
        return self._patches[number]

    def note_run(self, number: int, values: LineValues) -> None:
        self._values[number] = values

    def propose(self, wish: diagnosis.Wish) -> list[diagnosis.Patch]:
        """A bug in one kind of edit leaves those before it, and the rest of the search."""
        # Only now LibCST, which a healthy run need not wait for.
        from amp_regress._patches.project import Project
        from amp_regress._patches.wishes import patches_for

        first = self._values.get(0, LineValues())
        project = Project(self._program, self[wish.base], first, self._values.get(wish.base, first))
        numbers = []
        try:
            for patch in patches_for(project, wish):
                if patch not in self._patches:
                    self._patches.append(patch)
                numbers.append(self._patches.index(patch))
        except Exception as error:
            self._note(f"some patches were not tried, because writing them raised {error!r}.")
        for file, reason in project.unreadable.items():
            self._note(f"no patch to {file} was tried, because {reason}.")
        return [self._for_core(number) for number in dict.fromkeys(numbers)]

    def _note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def _for_core(self, number: int) -> diagnosis.Patch:
        patch = self[number]
        *earlier, last = dict.fromkeys(patch.changes)
        change = f"{', '.join(earlier)}, and {last}" if earlier else last
        file, line = next(((x.path, x.first_change) for x in patch.files), ("", 0))
        texts = change, patch.diff(), shlex.join(patch.words or ()), patch.setup, file
        # A file's name need not be UTF-8.
        change, diff, command, setup, file = (
            each.encode(errors="backslashreplace").decode() for each in texts
        )
        return diagnosis.Patch(number, change, diff, command, setup, file, line)
