"""What a check says while its command runs."""

import contextlib
import io
import os
import pty
import re
import termios
from types import SimpleNamespace

import pytest
from scripts import TRAINING, line_of

from amp_regress._script.mailbox import Mailbox, Plan, Position
from amp_regress._script.meanwhile import Meanwhile, progress_text


def screen_after(text, height):
    """The rows of a VT102, with those that have scrolled away, for the few codes that we send."""
    rows, row, column, saved = [""] * height, height - 1, 0, None
    gone = []
    for code in re.findall(r"\x1b\[?.|.", text, re.DOTALL):
        if code in ("\n", "\x1bD") and row == height - 1:
            gone, rows = [*gone, rows[0]], [*rows[1:], ""]
        elif code in ("\n", "\x1bD", "\x1b[B", "\x1b[A"):
            row = min(row + (-1 if code == "\x1b[A" else 1), height - 1)
        elif code == "\x1b[L":
            rows, column = [*rows[:row], "", *rows[row:-1]], 0
        elif code == "\x1b7":
            saved = row, column
        elif code == "\x1b8":
            row, column = saved
        elif code == "\r":
            column = 0
        else:
            assert len(code) == 1
            rows[row] = rows[row][:column].ljust(column) + code + rows[row][column + 1 :]
            column += 1
    return [each for each in gone + rows if each]


class Watched:
    """A mailbox, and a clock that the test moves."""

    def __init__(self, folder, stream, limit=None):
        self.mailbox, self.now = Mailbox(folder), 0
        self.mailbox.open(Plan("a100", limit, []))
        self._meanwhile = Meanwhile(self.mailbox, limit, lambda x: x, stream, lambda: self.now)

    def look_at(self, *times):
        for self.now in times:
            self._meanwhile.look()


class Found(SimpleNamespace):
    def __str__(self):
        return f"{self.file}:{self.line}: {self.kind}\n  more"


def report(time_ns, *lines):
    findings = [Found(file="a.py", line=line, kind="lost") for line in lines]
    return SimpleNamespace(time_ns=time_ns, first_fault=None, findings=findings)


def test_progress_goes_above_a_bar_which_goes_on_unharmed(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (5, 50))
    with os.fdopen(theirs, "w") as terminal:
        watched = Watched(tmp_path, terminal, limit=20)
        watched.mailbox.post("positions", "1", Position(2, True, "net.7", 1, 13, 15))
        terminal.write("loading\n\r 10%|#")
        watched.look_at(1, 16, 17)
        terminal.write("#  |")
    written = b""
    with contextlib.suppress(OSError):  # A terminal hands its text over in parts, and then raises.
        while part := os.read(ours, 4096):
            written += part
    assert screen_after(written.decode(), 5) == [
        "loading",
        "amp_regress: 2 of 20 steps done, 6 s each, about",
        "  2 min left",
        " 10%|##  |",
    ]
    os.close(ours)


@pytest.mark.parametrize(
    ("position", "limit", "text"),
    [
        (
            Position(0, False, "net.7", 10, 10, 0),
            4,
            "0 of 4 steps done, 15 min into step 0, now in net.7",
        ),
        (Position(3000, True, "", 0, 900, 0), None, "steps done: 3000, 0.3 s each"),
        (
            Position(1, True, "", 0, 850, 0),
            20,
            "1 of 20 steps done, 14 min each, about 4.5 h left, 55 s into step 1",
        ),
    ],
)
def test_the_words_of_progress(position, limit, text):
    assert progress_text(position, limit, 905) == text


def test_a_log_gets_each_finding_that_lasts_and_the_advice_once(tmp_path):
    watched = Watched(tmp_path, log := io.StringIO())
    watched.mailbox.post("positions", "1", Position(2, True, "", 1, 13, 15))
    watched.mailbox.post("reports", "1", report(1, 7, 8))
    watched.look_at(1, 5)
    assert log.getvalue() == ""
    watched.mailbox.post("reports", "1", report(2, 8))
    watched.look_at(6, 12, 30, 61, 200, 5000)
    assert log.getvalue().splitlines() == [
        "amp_regress: a.py:8: lost; the command goes on, and Ctrl-C ends it",
        "amp_regress: Ctrl-C gives the verdict so far, and --steps N ends the command sooner",
    ]


def test_a_finding_that_was_told_is_taken_back_when_it_goes(tmp_path):
    watched = Watched(tmp_path, log := io.StringIO())
    watched.mailbox.post("reports", "1", report(1, 7))
    watched.look_at(1, 12)
    watched.mailbox.post("reports", "1", report(2))
    watched.look_at(13, 30)
    assert log.getvalue().splitlines()[1:] == [
        "amp_regress: later steps did not bear this out: a.py:7: lost"
    ]


def test_a_fault_is_told_while_gradients_accumulate(project):
    """The script takes its step only after it has read of its fault."""
    script = """
import time, torch
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for size in (1, 1e6):
    with torch.autocast("cuda", torch.float16):
        model(torch.full((2, 8), size, device="cuda") * 1.0).mean().backward()
for _ in range(600):
    if "goes on" in open("../stderr").read():
        print("told ahead of the step")
        break
    time.sleep(0.1)
optimizer.step()
"""
    project.write("train.py", script)
    assert "told ahead of the step" in project.run("train.py", 1).stdout


def test_a_fault_is_told_while_the_command_runs(project):
    """The script waits until it has read of its fault."""
    wait = """
import os, pathlib, pickle, time
positions = pathlib.Path(os.environ["AMP_REGRESS_CHECK"], "positions")
time.sleep(1.1)
net.head(x[0].cuda())
told = pickle.loads(next(positions.iterdir()).read_bytes())
print("told", told.steps, told.place)
for _ in range(600):
    if "goes on" in open("../stderr").read():
        break
    time.sleep(0.1)
"""
    project.write("train.py", TRAINING + wait)
    result = project.run("train.py 2000", 1)
    place = f"train.py:{line_of(TRAINING, 'x * x')}"
    assert f"amp_regress: {place}: a result overflows fp16; the command goes on" in result.stderr
    assert "told 12 net.head" in result.stdout
