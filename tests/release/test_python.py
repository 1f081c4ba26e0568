"""Code and goldens that were made with a released Python package keep working."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from release import interface
from release.stored import each_release, missing_from

pytestmark = pytest.mark.usefixtures("package")

USERS_TESTS = sorted((Path(__file__).parent.parent / "formats").glob("v*/pytest/*.py"))
POSITIONAL = ("positional_only", "positional_or_keyword")
BY_KEYWORD = ("positional_or_keyword", "keyword_only")


def broken_calls(released, today):
    """How a call that fitted the `released` parameters can fail to fit those of `today`."""
    by_name = {name: (kind, is_optional) for name, kind, is_optional in today}
    for position, (name, kind, was_optional) in enumerate(released):
        if name not in by_name:
            yield f"`{name}` is gone"
            continue
        kind_today, is_optional = by_name[name]
        if kind in POSITIONAL and (kind_today not in POSITIONAL or list(by_name)[position] != name):
            yield f"`{name}` has moved"
        if kind in BY_KEYWORD and kind_today not in BY_KEYWORD:
            yield f"`{name}` is no keyword"
        if was_optional and not is_optional:
            yield f"`{name}` has lost its default"
    known = {name for name, _, _ in released}
    for name, kind, is_optional in today:
        if name not in known and not is_optional and not kind.startswith("var_"):
            yield f"`{name}` is new, and required"


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda a, b=1, *, c=2, d=3, **others: None, []),
        (lambda a, b=1: None, ["`c` is gone"]),
        (lambda a, d=3, b=1, *, c=2: None, ["`b` has moved"]),
        (lambda a, *, b=1, c=2: None, ["`b` has moved"]),
        (lambda a, /, b=1, *, c=2: None, ["`a` is no keyword"]),
        (lambda a, b, *, c=2: None, ["`b` has lost its default"]),
        (lambda a, b=1, *, c=2, d: None, ["`d` is new, and required"]),
    ],
)
def test_each_way_to_break_a_call_is_seen(today, expected):
    released = interface.parameters_of(lambda a, b=1, *, c=2: None)
    assert list(broken_calls(released, interface.parameters_of(today))) == expected


@each_release
def test_names_and_arguments_stay(released):
    today = interface.python_names()
    assert [name for name in released["python_names"] if name not in today] == []
    assert [
        f"{name}: {problem}"
        for name, parameters in released["python_names"].items()
        if parameters is not None
        for problem in broken_calls(parameters, today[name] or [])
    ] == []


@each_release
def test_the_plugin_keeps_its_flags(released):
    assert missing_from(interface.pytest_flags(), released["pytest_flags"]) == []


@pytest.mark.parametrize("file", USERS_TESTS, ids=lambda file: f"{file.parts[-3]}-{file.stem}")
def test_a_golden_with_other_random_numbers_says_so_and_can_be_accepted(
    file, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    folder = shutil.copytree(file.parent, tmp_path / "tests")
    plugins = ["-p", "amp_regress.pytest_plugin", "-p", "no:cacheprovider", "--noconftest"]

    def run(*words):
        command = [sys.executable, "-B", "-m", "pytest", *plugins, "-k", "fp16", *words, file.name]
        return subprocess.run(command, capture_output=True, text=True, cwd=folder)

    done = run()
    assert done.returncode == 1, done.stdout + done.stderr
    assert re.search(
        "revision 1 .* other random numbers.* accept it anew: .*--amp-accept", done.stdout
    )
    assert run("--amp-accept").returncode == 0
    (golden,) = folder.glob("golden/*/*.fp16.*.json")
    assert json.loads(golden.read_text())["numerics_revision"] > 1
