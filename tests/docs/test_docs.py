"""The docs' links lead somewhere, their commands work, and their output is the program's."""

import itertools
import re
import shlex
from pathlib import Path

import pytest
from program.runner import Program

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text for language, text in found if language in languages]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert all(f"(docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_readmes_gate_is_the_one_that_the_guide_runs():
    (gate,) = blocks(PAGES[0], "python")
    guide = (ROOT / "docs/guard_your_model.md").read_text()
    assert re.sub(r"  #.*", "", gate) in guide


TRANSCRIPTS = [
    text for page in PAGES for text in blocks(page, "", "console") if text.startswith("$ ./amp_")
]


@pytest.mark.parametrize("text", TRANSCRIPTS, ids=lambda text: text.splitlines()[0])
def test_printed_output_is_real(amp, text):
    command, *lines = text.splitlines()
    actual = iter(amp(command.removeprefix("$ ./amp_regress ")).stdout.splitlines())
    for line in lines:
        assert line.strip() == "..." or line in actual, line


def selections():
    """The cells that each command names. Running all the commands would take an hour."""
    for page in PAGES:
        if page.name == "adding_a_scenario.md":
            continue
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if not line.startswith("./amp_regress") or "$" in line or "cuda" in line:
                continue
            words = shlex.split(line, comments=True)
            pairs = list(itertools.pairwise(words))
            options = [w for pair in pairs if pair[0] in ("--filter", "--emulate") for w in pair]
            for command, cell in pairs:
                if command in ("run", "explain"):
                    options = ["--filter", cell, "--emulate", "all"]
            if options:
                yield shlex.join(options)


@pytest.mark.parametrize("options", sorted(set(selections())))
def test_commands_name_cells_that_exist(amp, options):
    assert amp(f"list {options}").stdout


def test_every_option_in_the_help_is_documented(amp):
    page = (ROOT / "docs/command_line.md").read_text()
    for command in ("", "run", "explain", "report", "calibrate"):
        for option in set(re.findall(r"--[a-z-]+", amp(f"{command} --help").stdout)):
            assert option in page or option in ("--help", "--version"), option


def test_the_guide_to_adding_a_scenario(build, tmp_path):
    guide = Program(build / "bin/guide_suite", tmp_path)
    script = "".join(blocks(ROOT / "docs/adding_a_scenario.md", "sh"))
    for line in re.findall(r"\./amp_regress (.*)", script):
        guide(shlex.join(shlex.split(line.replace("$seed", "3"), comments=True)))
    assert "reproduced nonfinite_loss" in guide("--all --emulate all").stdout
