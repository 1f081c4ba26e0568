"""docs/catalogue.md and docs/scenarios.md say what the scenarios' definitions say."""

import ast
import json
import re
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent.parent / "docs"
CATALOGUE = (DOCS / "catalogue.md").read_text()


def sections(text, marker):
    """(heading, body) for each heading of one level."""
    parts = re.split(rf"^{marker} (.*)\n", text, flags=re.MULTILINE)
    return list(zip(parts[1::2], parts[2::2], strict=True))


ENTRIES = [
    pytest.param(symptom, name, text, id=name)
    for symptom, group in sections(CATALOGUE, "##")
    for name, text in sections(group, "###")
]
each_entry = pytest.mark.parametrize(("symptom", "name", "text"), ENTRIES)


@pytest.fixture(scope="module")
def reported(build):
    """The scenarios that rebuild a report."""
    printed = subprocess.check_output([build / "bin/describe_scenarios"])
    return {name: scenario for name, scenario in json.loads(printed).items() if scenario["source"]}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)\n```$", text, flags=re.MULTILINE | re.DOTALL)


def commands(text):
    """The outcome that the entry gives for each cell that it runs."""
    (block,) = blocks(text, "sh")
    pattern = r"\./amp_regress run (\S+) +# (\w+)"
    return dict(re.fullmatch(pattern, line).groups() for line in block.splitlines())


def test_each_reported_failure_has_one_entry(reported):
    assert sorted(entry.id for entry in ENTRIES) == sorted(reported)


def test_each_reported_failure_has_its_construction_described(reported):
    described = {heading for heading, _ in sections((DOCS / "scenarios.md").read_text(), "##")}
    assert described == set(reported)


@each_entry
def test_an_entry_links_its_source(reported, symptom, name, text):
    assert f"]({reported[name]['source']})" in text


@each_entry
def test_an_entry_runs_a_failing_and_a_cured_cell(reported, symptom, name, text):
    shown = commands(text)
    assert shown == {cell: reported[name]["cells"].get(cell) for cell in shown}
    failing, *cured = shown.items()
    assert failing[1] != "healthy"
    assert {outcome for _, outcome in cured} == {"healthy"}
    for cell, _ in cured:
        assert cell.split("/")[:3] == failing[0].split("/")[:3], "a cure keeps GPU and precision"


@each_entry
def test_an_entry_gives_the_fixes_that_explain_prints(reported, symptom, name, text):
    cures = {key: guard for key, guard in reported[name]["guards"].items() if guard["change"]}
    assert {cell.split("/")[3] for cell in commands(text)} - {"none"} == set(cures)
    code = blocks(text, "python")
    if cures:
        assert code == [guard["pytorch"] for guard in cures.values()]
    assert code
    for lines in code:
        ast.parse(lines)


@each_entry
def test_the_index_lists_an_entry_under_its_symptom_and_outcome(symptom, name, text):
    index = CATALOGUE.split("\n## ")[0].splitlines()
    (row,) = (line for line in index if f"[{name}](#{name})" in line)
    outcome = next(iter(commands(text).values()))
    assert row.startswith(f"| {symptom} | `{outcome}` |")
