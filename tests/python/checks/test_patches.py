"""A step function's patches, the helper that they may call, and the options of a command."""

import ast
import copy
import importlib.util
import inspect
import io
import subprocess

import pytest
import torch
from loops import Squaring, labelled, training
from torch import nn

import amp_regress
from amp_regress._core import diagnosis
from amp_regress._observe.training_setup import TrainingSetup
from amp_regress._patches import lines
from amp_regress._patches.patch import EditedFile
from amp_regress._patches.program import Program
from amp_regress._patches.proposer import Proposer

LOOP = """\
import torch
def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 16).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler, low = torch.amp.GradScaler(init_scale=256), torch.bfloat16
    average = model.weight.detach().bfloat16()
    rates = torch.logspace(0, -1, 16).cuda()
    def step(times):
BODY
        return loss
    return model, step, [torch.randint(3000, (8, 1)).float() for _ in range(4)]
"""
FORWARD = """\
        with torch.autocast("cuda"):
            loss = model((times.cuda() * rates).sin()).float().pow(2).mean()
"""
UPDATE = """\
        scaler.scale(loss).backward()
        scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


@pytest.fixture
def loop_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return tmp_path / "loop.py"


def built(file):
    spec = importlib.util.spec_from_file_location("loop", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.build()


@pytest.mark.parametrize(
    ("body", "added"),
    [
        (FORWARD.replace(".cuda()", ".cuda().to(low)") + UPDATE, "(times.cuda() * rates)"),
        (FORWARD + UPDATE.replace("(loss)", "(scaler.scale(loss))"), "scaler.scale(loss).back"),
        (
            FORWARD
            + UPDATE.replace("()\n", "(); torch.nn.utils.clip_grad_norm_(model.weight, 1)\n", 1),
            "backward(); scaler.unscale_(optimizer); torch.nn",
        ),
    ],
    ids=["a cast that is the closure's only use", "scaled twice", "clipped on the same line"],
)
def test_a_step_functions_patch_applies_and_cures_it(loop_file, body, added):
    loop_file.write_text(text := LOOP.replace("BODY\n", body))
    model, step, batches = built(loop_file)
    code = step.__code__
    answer = amp_regress.explain(model, step, batches, out="out")
    assert (step.__code__, loop_file.read_text()) == (code, text)
    assert "+++ b/loop.py" in str(answer)
    subprocess.run(["git", "apply", "out/fix.patch"], check=True)
    assert added in loop_file.read_text()
    assert amp_regress.explain(*built(loop_file), search=False).ok


def test_state_that_is_made_before_the_step_gets_a_line_that_cures_it(loop_file):
    body = FORWARD + UPDATE + "        average.lerp_(model.weight.detach().to(average), 1e-3)\n"
    loop_file.write_text(LOOP.replace("BODY\n", body))
    model, step, batches = built(loop_file)
    (fix,) = amp_regress.explain(model, step, batches, steps=5).fixes
    assert (fix.pytorch, fix.patch) == ("average.data = average.data.float()", "")
    assert inspect.getclosurevars(step).nonlocals["average"].dtype == torch.bfloat16
    typed = LOOP.replace("    def step", f"    {fix.pytorch}\n    def step")
    loop_file.write_text(typed.replace("BODY\n", body))
    assert amp_regress.explain(*built(loop_file), steps=5).ok


def test_state_that_the_step_does_not_name_gets_an_interception(loop_file):
    body = FORWARD + UPDATE + "        get().lerp_(model.weight.detach().to(get()), 1e-3)\n"
    hidden = LOOP.replace("    def step", "    get = lambda: average\n    def step")
    loop_file.write_text(hidden.replace("BODY\n", body))
    answer = amp_regress.explain(*built(loop_file), steps=5)
    assert [(x.remedy, x.is_intercepted) for x in answer.fixes] == [("fp32_state", True)]
    assert "by intercepting the loop's calls" in str(answer)


def test_a_fix_says_which_finding_it_leaves(loop_file):
    body = FORWARD + UPDATE + "        get().lerp_(model.weight.detach().to(get()), 1e-3)\n"
    hidden = LOOP.replace("    def step", "    get = lambda: average\n    def step")
    loop_file.write_text(hidden.replace("BODY\n", body.replace(".cuda()", ".cuda().to(low)")))
    fix = amp_regress.explain(*built(loop_file), steps=5).fixes[0]
    assert [each.kind for each in fix.remaining] == ["merged_values"]


def test_a_bug_in_one_kind_of_edit_leaves_the_other_fixes(monkeypatch):
    monkeypatch.setattr(lines, "changes_at_line", lambda *_: {}["half"])
    loop = training(Squaring())
    answer = amp_regress.explain(loop.model, loop.step, labelled())
    assert [fix.kind for fix in answer.fixes] == ["fp32_modules", "bf16"]
    assert "KeyError('half')" in answer.notes[0]


def test_a_bug_in_a_rerun_leaves_what_was_known():
    def raise_at_bf16(trial):
        if "bf16" in trial:
            raise KeyError("half")

    loop = training(Squaring())
    answer = amp_regress.explain(loop.model, loop.step, labelled(), progress=raise_at_bf16)
    assert (answer.cause, answer.fixes[0].kind) == ("result_too_large", "fp32_lines")
    assert answer.notes == ["the reruns ended early, with KeyError: 'half'"]


def test_training_that_explodes_is_still_rerun_in_fp32():
    model = nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e3)

    def step(x, _):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(x).float().pow(2).mean()
        loss.backward()
        optimizer.step()
        return loss

    answer = amp_regress.explain(model, step, labelled())
    assert (answer.cause, answer.fixes) == ("fails_in_fp32_too", [])


def test_keep_in_fp32_hands_on_a_half_models_dtype_and_can_be_copied_and_saved():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4))
    keys = list(model.cuda().half().state_dict())
    amp_regress.keep_in_fp32(amp_regress.keep_in_fp32(model, "*.0"), "1.0")
    assert [x.dtype for x in model.parameters()][::2] == [torch.half, torch.float, torch.half]
    assert list(model.state_dict()) == keys
    x = torch.ones(1, 4).cuda().half()
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(other(x), model(x))
        nn.init.zeros_(other[1][0].weight)
        assert not torch.equal(other(x), model(x))
    with pytest.raises(ValueError, match=r"Sequential.named_modules\(\) matches 'head'"):
        amp_regress.keep_in_fp32(model, "head")


@pytest.mark.parametrize(
    ("command", "wanted", "expected"),
    [
        ("python t.py --fp16 --lr 16", "bf16", "python t.py --bf16 --lr 16"),
        ("python t.py --fp16 True -v", "fp32", "python t.py -v"),
        ("python t.py --fp16 False", "bf16", None),
        ("python t.py --variant fp16 --fp16", "bf16", "python t.py --variant fp16 --bf16"),
        ("python t.py float16.txt fp16", "bf16", None),
        (
            "accelerate launch --mixed_precision fp16",
            "fp32",
            "accelerate launch --mixed_precision no",
        ),
        ("python t.py trainer.precision=16", "bf16", "python t.py trainer.precision=bf16-mixed"),
        ("DTYPE=float16 python t.py", "fp32", "DTYPE=float32 python t.py"),
    ],
)
def test_a_commands_own_words(command, wanted, expected):
    proposer = Proposer(Program("fp16", TrainingSetup(), False, tuple(command.split())))
    words = [" ".join(proposer[x.id].words) for x in proposer.propose(diagnosis.Wish(wanted))]
    assert (words, proposer.notes) == ([expected] if expected else [], [])


@pytest.mark.parametrize(
    ("name", "text", "wanted", "expected"),
    [
        ("a.yaml", "mixed_precision: fp16\n", "fp32", 'mixed_precision: "no"\n'),
        ("a.yaml", "fp16: true\nbf16: false\n", "fp32", "fp16: false\nbf16: false\n"),
        ("a.yaml", "fp16: true\nbf16: false\n", "bf16", "fp16: false\nbf16: true\n"),
        ("a.yaml", "fp16: yes\nbf16: FALSE\n", "bf16", "fp16: no\nbf16: TRUE\n"),
        ("a.json", '{"fp16": {"enabled": true}}', "bf16", '{"bf16": {"enabled": true}}'),
        (
            "a.sh",
            "python t.py \\\n  --fp16 # --fp16\n",
            "bf16",
            "python t.py \\\n  --bf16 # --fp16\n",
        ),
    ],
)
def test_a_file_that_a_command_names(loop_file, name, text, wanted, expected):
    loop_file.with_name(name).write_text(text)
    proposer = Proposer(Program("fp16", TrainingSetup(), False, ("run", f"--config={name}")))
    (patch,) = proposer.propose(diagnosis.Wish(wanted))
    subprocess.run(["git", "apply"], input=proposer[patch.id].diff().encode(), check=True)
    assert loop_file.with_name(name).read_text() == expected


@pytest.mark.parametrize(
    "name", ["ml-packages/loop.py", 'a "b"\\c.py', "a\tb\n.py", "modèle 2.py", "caf\udce9.py"]
)
def test_git_finds_the_file_of_a_diff(loop_file, name):
    (file := loop_file.parent / name).parent.mkdir(exist_ok=True)
    file.write_text("x = 1\n")
    diff = EditedFile(str(file), "x = 1\n", "x = 2\n", (1,)).diff()
    subprocess.run(["git", "apply"], input=diff.encode(), check=True)
    assert file.read_text() == "x = 2\n"


def test_a_line_that_another_library_left_on_a_shared_node_is_ignored(monkeypatch):
    shared = ast.parse("x").body[0].value.ctx
    for name in ("lineno", "end_lineno"):
        monkeypatch.setattr(shared, name, 900, raising=False)
    assert EditedFile.unchanged("loop.py", "y = x\n").tree().body[0].lineno == 1
