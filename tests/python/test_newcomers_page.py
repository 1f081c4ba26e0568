"""Follows docs/guard_your_model.md from top to bottom, with its code as it stands."""

import re
import sys
from pathlib import Path

import amp_regress

pytest_plugins = ["pytester"]

PAGE = Path(__file__).parents[2] / "docs/guard_your_model.md"


def apply_diff(file, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def as_pattern(shown):
    """Figures with a fraction may differ in their last digits from one CPU to another."""
    return ".*" + re.sub(r"\d+\\\.\d+|(\\\.){3}", ".*", re.escape(shown.strip()))


def test_the_page_goes_from_red_to_green(pytester, monkeypatch):
    assert amp_regress.Gate
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # PyTorch imports parts of itself late, and they cannot be imported twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda _: None)
    statuses = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        first, *rest = text.splitlines()
        if language == "python":
            (pytester.path / first.removeprefix("# ")).write_text(text)
        elif language == "diff":
            apply_diff(pytester.path / "training.py", text)
        else:
            assert first == "$ pytest"
            result = pytester.runpytest_inprocess("-p", "amp_regress.pytest_plugin")
            del sys.modules["training"], sys.modules["test_training"]
            result.stdout.re_match_lines([as_pattern(line) for line in rest if line.strip()])
            statuses.append(result.ret)
    assert statuses == [1, 1, 0]
