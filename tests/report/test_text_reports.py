"""junit.xml and summary.md, read as their consumers read them."""

import html
import re

from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt
from program.runner import SMALL

from report.folders import HOSTILE

FILES = {"results.json", "junit.xml", "summary.md", "report.html"}


def test_every_out_gets_every_file(suite):
    for name, command in {"run": f"run {SMALL}", "accept": f"accept --filter {SMALL}"}.items():
        suite(f"{command} --out {name}")
        assert {file.name for file in (suite.folder / name).iterdir()} >= FILES
    assert suite.cells("run")[SMALL]["command"] == f"amp_regress run {SMALL}"


def test_junit_has_a_case_per_cell_and_per_problem(night):
    junit = JUnitXml.fromfile(str(night.folder / "after/junit.xml"))
    cases = {case.name: case for suite in junit for case in suite}
    kinds = {"pass": [], "fail": [Failure], "skip": [Skipped]}
    expected = {name: kinds[cell["status"]] for name, cell in night.cells("after").items()}
    results = {name: [type(result) for result in case.result] for name, case in cases.items()}
    assert results == expected | {"missing_device 1": [Error]}
    assert (junit.tests, junit.failures, junit.errors, junit.skipped) == (10, 3, 1, 1)
    assert [(suite.tests, suite.failures) for suite in junit] == [(1, 0), (4, 0), (5, 3)]

    assert cases["small/emu_a100/fp16/none/off"].result[0].type == "no_longer_reproduces"
    assert "(emulated)" in cases[SMALL].system_out
    real = cases["small/cuda_h100/fp16/none/off"]
    assert real.result[0].message == HOSTILE
    assert "second\ufffd line" in real.result[0].text
    assert "flaky: it passed when rerun; host node7; card GPU-1234" in real.result[0].text
    assert f"(real GPU)\noutcome: healthy\n{HOSTILE}" in real.system_out


def test_the_summary_puts_changes_first_and_keeps_messages_as_text(night):
    text = (night.folder / "after/summary.md").read_text()
    page = MarkdownIt("commonmark").enable("table").render(text)
    assert re.findall(r"<h\d>(.*)</h", page) == [
        "amp_regress: ✕ failed",
        "Since the baseline",
        "Problems",
        "Failures",
        "Cells by scenario and GPU",
    ]
    own_tags = "h2 h3 p pre code strong br table thead tbody tr th td details summary"
    assert set(re.findall(r"</?([^\s>]+)", page)) == set(own_tags.split())
    blocks = re.findall(r"<pre>(.*?)</pre>", page, re.DOTALL)
    assert sum(html.unescape(block).count(HOSTILE) for block in blocks) == page.count("@user") == 4
    assert re.findall(r"<th><code>(\w+)</code><br>(.*)</th>", page) == [
        ("cuda_h100", "real GPU"),
        ("cuda_t4", "real GPU"),
        ("emu_v100", "emulated"),
        ("emu_a100", "emulated"),
    ]
    assert "✓ passed" in (night.folder / "before/summary.md").read_text()


def test_a_bad_run_that_was_not_judged_is_not_green_in_junit(amp):
    amp("run unscale_during_accumulation/emu_a100/fp16/none/dynamic --out out")
    assert JUnitXml.fromfile(str(amp.folder / "out/junit.xml")).skipped == 1
