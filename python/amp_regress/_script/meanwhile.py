"""What a check says while its command runs: what it has found, and how far the command is."""

import contextlib
import math
import os
import textwrap
import time
from collections.abc import Callable
from typing import TextIO

from amp_regress._core import diagnosis
from amp_regress._script.mailbox import Mailbox, Position
from amp_regress._script.report import Report

# A verdict that comes sooner needs no preview. A log is read later than a terminal.
SECONDS_BEFORE_NEWS_ON_A_TERMINAL, SECONDS_BEFORE_NEWS = 2, 10
SECONDS_BEFORE_PROGRESS, SECONDS_BEFORE_ADVICE = 15, 60
_MOST_SECONDS_BETWEEN_PROGRESS = 300

# Makes room at the bottom, and inserts a line above the cursor's. The cursor stays where it was in
# its own line, so a progress bar or half a line of the command's is left as it is.
_LINE_ABOVE = "\x1bD\x1b[A\x1b7\x1b[L\r{}\x1b8\x1b[B"


class Progress:
    """On a terminal, says now and then how far a run is on its way to `limit` steps."""

    def __init__(
        self,
        mailbox: Mailbox,
        limit: int | None,
        stream: TextIO,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._mailbox, self._limit, self._stream = mailbox, limit, stream
        self._clock, self._began = clock, clock()
        self._due_at = self._began + SECONDS_BEFORE_PROGRESS if stream.isatty() else math.inf

    def look(self) -> None:
        if (now := self._clock()) < self._due_at:
            return
        if positions := self._mailbox.read("positions").values():
            latest = max(positions, key=lambda each: (each.is_training, each.time))
            _say(self._stream, progress_text(latest, self._limit, now))
            self._due_at = now + min(now - self._began, _MOST_SECONDS_BETWEEN_PROGRESS)


class Meanwhile:
    """`limit` is that of `--steps`, and `explain` says what one report shows."""

    def __init__(
        self,
        mailbox: Mailbox,
        limit: int | None,
        explain: Callable[[Report], diagnosis.Explanation],
        stream: TextIO,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._mailbox, self._limit, self._explain = mailbox, limit, explain
        self._stream, self._clock = stream, clock
        self._delay = SECONDS_BEFORE_NEWS_ON_A_TERMINAL if stream.isatty() else SECONDS_BEFORE_NEWS
        self._progress = Progress(mailbox, limit, stream, clock)
        self._advice_at = clock() + SECONDS_BEFORE_ADVICE
        self._newest: dict[str, int] = {}
        """By name: the time of the latest report that was looked at."""
        self._news: dict[str, dict[str, tuple[str, float]]] = {}
        """By report and by place: the words, and since when they are known."""
        self._said: dict[str, str] = {}

    def look(self, tells_progress: bool = True) -> None:
        """Of a launcher's several checks, one tells the progress of all."""
        self.take_back_what_is_refuted()
        now = self._clock()
        for news in self._news.values():
            for place, (words, since) in news.items():
                if place not in self._said and now >= since + self._delay:
                    self._said[place] = words
                    _say(self._stream, f"{words}; the command goes on, and Ctrl-C ends it")
        if not tells_progress:
            return
        self._progress.look()
        if now >= self._advice_at:
            self._advice_at = math.inf
            option = "a smaller --steps" if self._limit else "--steps N"
            advice = f"Ctrl-C gives the verdict so far, and {option} ends the command sooner"
            _say(self._stream, advice)

    def take_back_what_is_refuted(self) -> None:
        self._gather_news()
        known = {place for news in self._news.values() for place in news}
        for place in [each for each in self._said if each not in known]:
            _say(self._stream, f"later steps did not bear this out: {self._said.pop(place)}")

    def _gather_news(self) -> None:
        for name, report in self._mailbox.read("reports").items():
            if self._newest.get(name) == report.time_ns:
                continue
            self._newest[name] = report.time_ns
            so_far, known = self._explain(report), self._news.get(name, {})
            found: dict[str, str] = {}
            if (fault := so_far.first_fault) is not None:
                found[f"{fault.file}:{fault.line}"] = fault.summary()
            for each in so_far.findings:
                found[f"{each.file}:{each.line} {each.kind}"] = str(each)
            self._news[name] = {
                place: known.get(place, (text.partition("\n")[0], self._clock()))
                for place, text in found.items()
            }


def _say(stream: TextIO, text: str) -> None:
    text = diagnosis.printable(f"amp_regress: {text}")
    with contextlib.suppress(OSError):  # The command must go on without a terminal.
        if stream.isatty() and os.environ.get("TERM", "dumb") != "dumb":
            width = os.get_terminal_size(stream.fileno()).columns or 80
            lines = textwrap.wrap(text, max(width - 1, 20), subsequent_indent="  ")
            stream.write("".join(map(_LINE_ABOVE.format, lines)))
        else:
            stream.write(f"{text}\n")
        stream.flush()


def progress_text(position: Position, limit: int | None, now: float) -> str:
    """Such as "3 of 20 steps done, 40 s each, about 11 min left"."""
    done, running = position.steps, now - position.step_began
    unit = "steps" if position.is_training or not done else "forward passes"
    parts = [f"{done} of {limit} {unit} done" if limit else f"{unit} done: {done}"]
    if done:
        each = (position.step_began - position.began) / done
        parts.append(f"{_duration(each)} each")
        if limit and done < limit:
            left = (limit - done) * each - min(running, each)
            parts.append(f"about {_duration(left)} left")
    if running >= SECONDS_BEFORE_PROGRESS or not done:
        place = f", now in {position.place}" if position.place else ""
        parts.append(f"{_duration(running)} into step {done}{place}")
    return ", ".join(parts)


def _duration(seconds: float) -> str:
    if seconds >= 100 * 60:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 100:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
