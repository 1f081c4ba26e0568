"""Runs the examples of the manual and the docstrings, and holds them to the output shown."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from docs.pages import PAGES, README, ROOT, blocks, fenced, name_of

import amp_regress
from amp_regress._script import options

pytest_plugins = ["pytester"]

API = ROOT / "docs/reference/python.md"
TUTORIAL = ROOT / "docs/tutorial/fix_a_nan.md"
CI_GUIDE = ROOT / "docs/how-to/guard_a_model_in_ci.md"
LOOP = blocks(API, "python")[0]


def apply_diff(file, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def assert_shown(lines, output):
    """Figures with a fraction may differ in their last digits from one CPU to another."""
    rest = iter(output.splitlines())
    for line in filter(str.strip, lines):
        pattern = re.sub(r"\d+\\\.\d+|(\\\.){3}", ".*", re.escape(line))
        assert line == "..." or any(re.fullmatch(pattern, x) for x in rest), f"{line}\n\n{output}"


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    assert amp_regress.Gate
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run():
        result = pytester.runpytest_inprocess("-p", "amp_regress.pytest_plugin")
        for file in pytester.path.glob("*.py"):
            sys.modules.pop(file.stem, None)
        return result

    return run


@pytest.mark.parametrize("name", amp_regress.__all__)
def test_a_public_name_has_an_example_and_is_in_the_reference(name):
    assert "Examples:" in getattr(amp_regress, name).__doc__
    assert f"\n## {name}\n" in API.read_text()


@pytest.mark.filterwarnings("ignore:.*GradScaler is enabled", "ignore:amp_regress")
@pytest.mark.parametrize("text", blocks(API, "pycon"), ids=lambda text: text[4:60].split("\n")[0])
def test_a_docstrings_session(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(LOOP, names)
    session = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    assert (
        not doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(session).failed
    )


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if blocks(x, "python") and x != CI_GUIDE and x.name != "catalogue.md"],
    ids=name_of,
)
def test_a_pages_python(page, pytester, run_pytest):
    code = "\n".join(text for text in blocks(page, "python") if text != LOOP)
    pytester.makepyfile(
        test_page=f"{LOOP}\nloader = batches + too_large\ndef test_the_rest_ran(): pass\n"
        f"with amp_regress.emulate('a100'):\n{textwrap.indent(code, '    ')}"
    )
    outcomes = run_pytest().parseoutcomes()
    assert outcomes["passed"] > 0
    assert outcomes.get("failed", 0) == code.count("# Fails until")


def test_the_ci_guide_goes_from_red_to_green(pytester, run_pytest):
    statuses = []
    for language, text in fenced(CI_GUIDE):
        first, *rest = text.splitlines()
        if language == "python":
            (pytester.path / first.removeprefix("# ")).write_text(text)
        elif language == "diff":
            apply_diff(pytester.path / "training.py", text)
        else:
            assert first == "$ pytest"
            result = run_pytest()
            assert_shown(rest, result.stdout.str())
            statuses.append(result.ret)
    assert statuses == [1, 1, 0]


def test_the_commands_for_a_users_own_script_are_well_formed(monkeypatch):
    monkeypatch.chdir(ROOT / "examples/scripts")
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    calls = re.findall(r"amp_regress ((?:python|check) .*)", text)
    assert calls
    for call in calls:
        assert set(options.parse(shlex.split(call)).gpus) <= {
            gpu.profile for gpu in amp_regress.emulated_gpus()
        }


def test_the_readme_shows_the_tutorials_runs():
    (shown,) = blocks(README, "console")
    assert_shown(shown.splitlines(), "".join(blocks(TUTORIAL, "console")))


@pytest.mark.parametrize(
    "page", [x for x in PAGES if blocks(x, "console") and x not in (README, CI_GUIDE)], ids=name_of
)
def test_a_pages_commands(page, build, tmp_path, monkeypatch):
    # The pages say `python`, which has to be the one that has PyTorch, as in an active environment.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    folder = shutil.copytree(ROOT / "examples/scripts", tmp_path / "scripts")
    for language, text in fenced(page):
        for session in re.split(r"^\$ ", text, flags=re.M)[1:] if language == "console" else ():
            command, *lines = session.splitlines()
            words = shlex.split(command)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            program = [build.absolute() / "bin/amp_regress"]
            if words[1] in ("check", "python"):
                program = [sys.executable, "-m", "amp_regress"]
            elif words[0] == "git":
                program = ["git"]
            done = subprocess.run([*program, *words[1:]], cwd=folder, text=True, **pipes)
            assert_shown(lines, done.stdout)
