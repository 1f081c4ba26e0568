"""`amp_regress check` runs a script as python does, and calls only what it saw healthy."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from scripts import HEAD, TRAINING, line_of

SELF_PORTRAIT = """
import json, sys, torch, __main__
torch.nn.Linear(2, 2).cuda()(torch.ones(2).cuda())
names = ("__name__", "__file__", "__package__")
print(json.dumps([sys.argv, sys.path[0], [getattr(__main__, name) for name in names],
                  vars(__main__) is globals(), __spec__ and __spec__.name]))
"""


@pytest.mark.parametrize("target", ["tool/train.py", "-m tool.train", "-m tool", "tool"])
def test_the_script_sees_what_python_gives_it(project, target):
    for name in ("train", "__main__"):
        project.write(f"tool/{name}.py", SELF_PORTRAIT)
    project.write("tool/__init__.py", "")
    words = f"{target} --steps 9 -- -m x"
    seen = json.loads(project.run(words, 0).stdout)

    project.write("tool/torch.py", "")  # So that the real python need not load PyTorch.
    for name in ("train", "__main__"):
        project.write(f"tool/{name}.py", re.sub(r"torch, |torch\.nn.*", "", SELF_PORTRAIT))
    plain = subprocess.check_output([sys.executable, *words.split()], cwd=project.folder)
    assert seen == json.loads(plain)


def test_a_sound_script_is_healthy(project):
    project.write("train.py", TRAINING)
    result = project.run("train.py 1", 0)
    assert result.stdout.endswith("step 11\nfinished\n")
    assert "healthy (12 steps in fp16 on an emulated NVIDIA A100" in result.stderr
    assert "Headroom, in bits" not in result.stderr
    answer = result.answer
    assert (answer["outcome"], answer["steps"], answer["emulated"]) == ("healthy", 12, True)
    assert answer["first_fault"] is answer["error"] is answer["cause"] is None


def test_a_fault_has_its_line_and_is_plotted(project):
    file = project.write("train <b>.py", TRAINING)
    result = project.run("--emulate T4 'train <b>.py' 2000", 1)
    line = line_of(TRAINING, "x * x")
    assert f"train <b>.py:{line}: a result overflows fp16\n    return (x * x)" in result.stderr
    expected = {"step": 7, "model": "net", "module": "square", "op": "aten::mul", "rank": 0}
    assert result.answer["first_fault"].items() >= (expected | {"file": str(file)}).items()


def test_verbose_adds_the_headroom_table(project):
    project.write("train.py", TRAINING)
    assert "Headroom, in bits" in project.run("-v train.py 1", 0).stderr


def test_steps_ends_the_script(project):
    project.write("train.py", TRAINING)
    result = project.run("--steps 3 train.py 2000", 0)
    assert result.stdout == "step 0\nstep 1\nstep 2\n"
    assert result.answer["steps"] == 3


def test_an_exception_is_shown_as_python_shows_it(project):
    source = TRAINING.replace('print("step", step)', '{}["lable"]')
    file = project.write("train.py", source)
    result = project.run("train.py 1", 1)
    line = line_of(source, "lable")
    assert result.stderr.startswith(
        f'Traceback (most recent call last):\n  File "{file}", line {line}'
    )
    error = {"type": "KeyError", "text": "'lable'", "file": str(file), "line": line}
    assert result.answer["error"].items() >= error.items()


@pytest.mark.parametrize(("ending", "status"), [("0", 0), ("3", 1), ("'no data'", 1)])
def test_a_script_that_exits(project, ending, status):
    project.write("train.py", f"{TRAINING}sys.exit({ending})")
    assert project.run("train.py 1", status).answer["steps"] == 12


def test_a_syntax_error(project):
    project.write("train.py", "x = 1\ndef")
    error = project.run("--explain train.py", 1).answer["error"]
    assert (error["type"], error["line"]) == ("SyntaxError", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "missing.py: no such script"),
        ("-m no.such", "no.such: no such module"),
        ("--emulate a100,mi300 idle.py", "cannot emulate 'mi300'"),
        ("--steps 0 idle.py", "at least 1"),
        ("", "name the script"),
        ("idle.py", "nothing to check"),
        ("--allow layer=3 idle.py", "none of module="),
        ("--recording nowhere idle.py", "no such recording"),
        ("--steps 2 backing_off.py 1", "skipped all 2 steps"),
    ],
)
def test_a_bad_call_gets_one_line(project, arguments, message):
    project.write("idle.py", HEAD + "model = nn.Linear(2, 2); torch.optim.SGD(model.parameters())")
    project.write("backing_off.py", TRAINING.replace("=64", "=2**40"))
    # A warm run that reaches its end gets Triton's report of leaks, which no user's first run has.
    result = project.run(arguments, 2, is_cold=arguments == "idle.py")
    (line,) = result.stderr.strip().splitlines()
    assert message in line
    assert result.answer is None or result.answer["status"] == 2


def test_standard_input_and_ctrl_c_through_the_program(project, build):
    source = TRAINING.replace('print("finished")', "print(input(), flush=True); input()")
    project.write("train.py", source)
    with subprocess.Popen(
        [build.absolute() / "bin/amp_regress", "python", "train.py", "1"],
        cwd=project.folder,
        env=os.environ | {"AMP_REGRESS_PYTHON": sys.executable},
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as process:
        print("typed", file=process.stdin, flush=True)
        assert "typed\n" in process.stdout
        process.send_signal(signal.SIGINT)
        assert process.wait() in (130, -signal.SIGINT)
        stderr = process.stderr.read()
    assert "KeyboardInterrupt" in stderr
    assert "interrupted, with no fault so far (12 steps" in stderr


def test_a_list_of_gpus_gets_a_row_for_each(project):
    project.write(
        "train.py",
        HEAD
        + "conv = nn.Conv2d(64, 4, 3, bias=False).cuda().half()\n"
        + "conv.weight.data[:, :32], conv.weight.data[:, 32:] = 0.5, -0.5\n"
        + "conv(torch.full((1, 64, 3, 3), 1000.0).cuda().half())",
    )
    result = project.run("--emulate gtx1660,a100 train.py", 1)
    *_, first, second = result.stderr.splitlines()
    assert first.split()[:5] == ["emulated", "gtx1660", "nonfinite_loss", "at", "train.py:6"]
    assert second.split() == ["emulated", "a100", "healthy"]
    assert all((result.out / gpu / "report.html").exists() for gpu in ("gtx1660", "a100"))


def test_master_weights_that_need_no_gradient_have_not_stalled(project):
    project.write(
        "masters.py",
        """
        import torch
        model = torch.nn.Linear(8, 1, bias=False).cuda().bfloat16()
        master = model.weight.detach().float()
        optimizer = torch.optim.SGD([master], 0.1)
        for x in torch.randn(6, 16, 8).cuda().bfloat16():
            model.zero_grad()
            model(x).float().square().mean().backward()
            master.grad = model.weight.grad.float()
            optimizer.step()
            model.weight.data.copy_(master)
        """,
    )
    assert project.run("masters.py", 0).answer["outcome"] == "healthy"


def test_a_gap_beside_a_finding_is_said_once(project):
    project.write(
        "host.py",
        """
        import torch
        model = torch.nn.Linear(8, 1).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 1e-5)
        for x in torch.randn(3, 16, 8).bfloat16():
            model(x).sum().backward()
            optimizer.step()
        """,
    )
    assert project.run("host.py", 1).stderr.count("computed on the CPU") == 1


def test_a_stale_file_that_openmp_removes_is_not_the_users(project):
    stale = Path(f"/dev/shm/__KMP_REGISTERED_LIB_{uuid.uuid4().hex}")
    stale.touch()
    project.write("tidy.py", f"import os; os.unlink({str(stale)!r})")
    try:
        assert "KMP" not in project.run("tidy.py", 2).stderr
    finally:
        stale.unlink()
