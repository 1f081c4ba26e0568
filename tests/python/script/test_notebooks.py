"""`check` on an .ipynb, the cell magic, and how results display in a notebook."""

import json
import re
import subprocess
import sys

import pytest
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from scripts import TRAINING, line_of
from traitlets.config import Config

import amp_regress

MODEL, _, LOOP = TRAINING.replace("float(sys.argv[1])", "factor").partition("net = Net()")
LOOP = f"net = Net(){LOOP}"


def notebook(*sources, language="python"):
    cells = [{"cell_type": "markdown", "source": "# Not code"}]
    cells += [{"cell_type": "code", "source": x.splitlines(keepends=True)} for x in sources]
    metadata = {"kernelspec": {"language": language}}
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4}, indent=1)


def test_a_notebook_is_checked_in_its_folder_and_a_fault_has_its_cell(project):
    project.write("work/settings.py", "factor = 2000")
    first = (
        "\n%matplotlib inline\n!echo from the shell\nfrom settings import factor\ndisplay(factor)"
    )
    last = "open('result.txt', 'w').close()"
    project.write("work/my train.ipynb", notebook(first, "", MODEL, f"%%time\n{LOOP}", last))
    before = project.files()
    result = project.check("'work/my train.ipynb'", 1)
    place = f"work/my train.ipynb#cell-2:{line_of(MODEL, 'x * x')}"
    assert f"{place}: a result overflows fp16\n    return (x * x)" in result.stderr
    assert result.answer["first_fault"]["model"] == "net"
    assert result.stdout.split()[:4] == ["from", "the", "shell", "2000"]
    assert "class Square" in (result.out / "report.html").read_text()
    assert result.answer["private"]["written"] == [str(project.folder / "work/result.txt")]
    assert project.files() == before


def test_cells_that_only_ipython_would_take(project):
    project.write("data/factor.txt", "1")
    probe = (
        "import builtins\nassert not hasattr(builtins, 'get_ipython')  # As pandas looks for it."
    )
    indented = "  factor = int(open('factor.txt').read())"
    project.write("a.ipynb", notebook(probe, "cd data", "ls", indented, MODEL, LOOP))
    assert "factor.txt" in project.check("a.ipynb", 0).stdout


def test_a_notebook_gets_a_patch_that_git_applies(project):
    project.write("a.ipynb", notebook("factor = 2000  # é", f"%%time\n{MODEL.rstrip()}", LOOP))
    result = project.check("--explain a.ipynb", 1)
    subprocess.run(["git", "apply", result.out / "fix.patch"], cwd=project.folder, check=True)
    assert "".join(json.loads(project.files()["a.ipynb"])["cells"][2]["source"])[:7] == "%%time\n"
    project.check("a.ipynb", 0)


def test_an_error_in_a_notebook_names_its_cell(project):
    project.write("a.ipynb", notebook("x = 0", "\n\n%pwd\ny = 1 / x").replace("\n", "\r\n"))
    error = project.check("a.ipynb", 1).answer["error"]
    assert (error["file"].rpartition("/")[2], error["line"]) == ("a.ipynb#cell-2", 4)
    assert error["code"] == "y = 1 / x"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("print(1)", "a.ipynb: this is not a notebook's JSON: Expecting value: line 1"),
        ('{"worksheets": []}', "a.ipynb: it has no list of cells as in nbformat 4"),
        ("[]", "a.ipynb: it has no list of cells"),
        (notebook("1").replace('"code"', '"Code"'), "cells[1] has an unknown type, 'Code'"),
        (notebook("1", language="R"), "a.ipynb: its kernel is for R"),
    ],
)
def test_a_file_that_is_no_python_notebook_is_refused(project, text, cause):
    project.write("a.ipynb", text)
    assert cause in project.check("a.ipynb", 2).stderr


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell in a shell that has the magic, the model's classes and `factor`."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell(f"%load_ext amp_regress\n{MODEL}\nfactor = 1").raise_error()
    yield lambda source: shell.run_cell(source, store_history=True)
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_the_magic_checks_a_cell_and_shows_the_summary(cell):
    sound = cell(f"%%amp_regress --emulate t4 --steps 3\n{LOOP}").result
    assert repr(sound).startswith("Healthy (3 steps in fp16 on an emulated Tesla T4)")
    assert cell("step").result == 3
    assert not torch.cuda.is_available()

    source = f"%%amp_regress\n\n{MODEL}factor = 2000\n{LOOP}"
    faulty = cell(source).result
    assert not faulty.ok
    assert json.loads(faulty.to_json())["first_fault"]["line"] == line_of(source, "x * x")
    html = faulty._repr_html_()
    assert "<h1>The loss is not finite</h1>" in html
    assert "return (x * x).clamp_min(1).log()\n</mark>" in html
    assert "<script" not in html


def test_the_magic_takes_a_model_of_an_earlier_cell(cell):
    cell("net = Net().bfloat16(); optimizer = torch.optim.SGD(net.parameters(), 1e-6)")
    step = "net(torch.randn(64, 8).bfloat16()).sum().backward(); optimizer.step(); net.zero_grad()"
    answer = json.loads(cell(f"%%amp_regress\nfor _ in range(20): {step}").result.to_json())
    assert answer["findings"][0]["kind"] == "lost_updates"


def test_the_rule_that_a_cell_is_offered_holds_when_it_runs_again(cell):
    cell("net = Net().bfloat16(); optimizer = torch.optim.SGD(net.parameters(), 1e-6)")
    step = "net(torch.randn(64, 8).bfloat16()).sum().backward(); optimizer.step(); net.zero_grad()"
    first = cell(f"%%amp_regress\nfor _ in range(5): {step}")
    rule = re.search(r'such as "(.*)"', repr(first.result))[1]
    assert rule == f"lost_updates <cell-{first.execution_count}>:2"
    again = cell(f"%%amp_regress --allow '{rule}'\nfor _ in range(5): {step}").result
    assert json.loads(again.to_json())["findings"] == []
    assert "Allowed: lost_updates" in repr(again)


def test_a_cell_that_raises_still_raises_after_its_verdict(cell):
    with capture_output() as shown:
        result = cell(f"%%amp_regress\n{LOOP}1 / 0")
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    assert shown.outputs[0].data["text/plain"].startswith("The script failed (12 steps")
    assert amp_regress.current_emulation() is None


@pytest.mark.parametrize("options", ["--steps 0", "--emulate a1000", "--explain", "'"])
def test_the_magic_refuses_bad_options_before_the_cell_runs(cell, options):
    assert isinstance(cell(f"%%amp_regress {options}\nfactor = 2").error_in_exec, UsageError)
    assert cell("factor").result == 1


def test_an_explanation_and_a_comparison_display_as_the_summary(tmp_path):
    model = torch.nn.Linear(4, 1)

    def step(x):
        with torch.autocast("cuda", torch.float16):
            model(x).sum().backward()

    answer = amp_regress.explain(model, step, [torch.full((2, 4), 1e5)], search=False, out=tmp_path)
    assert "model(x).sum().backward()\n</mark>" in answer._repr_html_()
    assert answer._repr_html_() in (tmp_path / "report.html").read_text()
    found = amp_regress.compare(torch.nn.GELU(), torch.nn.GELU("tanh"), torch.randn(8, 8))
    assert "<h1>Different: " in found._repr_html_()
