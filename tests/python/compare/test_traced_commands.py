"""`check --trace-ops`, `check --golden` and `diff`, as they are typed."""

import json
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import junitparser
import pytest
from docs.pages import ROOT
from traced_runs import diff_of, trace_of, train

from amp_regress._core import comparing
from amp_regress._script.inside.surroundings import arguments_in

SAMPLE = ROOT / "tests/formats/v1/command_golden"
EXAMPLE = (ROOT / "examples/scripts/accumulate.py").read_text()
SOUND = EXAMPLE.replace(".masked_fill(is_padding, -100)", "")

RANKS = """\
import os, sys, torch
from torch import nn
from torch.distributed.fsdp import fully_shard
rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8)).cuda()
if count > 1:
    torch.distributed.init_process_group("nccl")
    if sys.argv[1] == "fsdp":
        fully_shard(model)
    elif sys.argv[1] == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.randn(3, 16, 16):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x[rank::count].cuda()).float().square().mean()
    loss.backward()
    optimizer.step()
"""


def diff(folder, arguments, status):
    words = [sys.executable, "-m", "amp_regress", "diff", *shlex.split(arguments)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def keep(result, project, name):
    return Path(shutil.move(result.out, project.folder / name), "run.trace").read_bytes()


def test_exit_statuses_and_a_limit_on_the_steps(project):
    project.write("train.py", SOUND)
    keep(project.run("--trace-ops train.py", 0), project, "a")
    keep(project.run("--trace-ops --steps 2 train.py --micro-batches 2", 0), project, "b")
    assert "identical: no bit differs in 4 steps" in diff(project.folder, "a a", 0)
    assert "rounding" in diff(project.folder, "a b --out d", 1)
    assert json.loads((project.folder / "d/diff.json").read_text())["verdict"] == "rounding"
    assert "steps 2 to 3, which only A has" in diff(project.folder, "a b --tolerant", 0)
    project.run("--trace-ops train.py", 0)
    out = project.run("train.py", 0).out
    assert f"{out}/run.trace is missing; run that check again" in diff(
        project.folder, f"a {out}", 2
    )


def test_a_golden_from_green_to_red(project):
    project.write("train.py", SOUND)
    golden = shlex.quote(str(folder := project.folder / "golden"))
    assert "add --accept" in project.run(f"--golden {golden} train.py", 2).stderr
    assert "recorded the golden" in project.run(f"--golden {golden} --accept train.py", 0).stderr
    assert [each.name for each in folder.iterdir()] == ["run.trace"]
    recorded = (folder / "run.trace").read_bytes()

    green = project.run(f"--golden {golden} --emulate h100 train.py --micro-batches 2", 0)
    assert junitparser.JUnitXml.fromfile(str(green.out / "junit.xml")).failures == 0
    assert "took 4 steps, and B 2" in project.run(f"--golden {golden} --steps 2 train.py", 1).stderr
    project.write("train.py", SOUND.replace("nn.GELU()", 'nn.GELU("tanh")'))
    red = project.run(f"--golden {golden} train.py", 1)
    ((case,),) = junitparser.JUnitXml.fromfile(str(red.out / "junit.xml"))
    assert case.result[0].message.endswith("in the forward pass of step 0, at 2")
    assert "aten::gelu(approximate=tanh)" in case.result[0].text

    project.write("train.py", SOUND + "raise KeyError('<late>')\n")
    assert "was left alone" in project.run(f"--golden {golden} --accept train.py", 1).stderr
    assert "Only B failed: KeyError" in project.run(f"--golden {golden} train.py", 1).stderr
    assert (folder / "run.trace").read_bytes() == recorded


def test_a_file_of_the_same_name_is_not_replaced(project):
    project.write("train.py", SOUND)
    for content in ("my own notes\n", "\nnotes after a blank line\n", "amp_regress run trace 2\n"):
        file = project.write("golden/run.trace", content)
        assert "will not replace" in project.run("--golden golden --accept train.py", 2).stderr
        assert str(file) in project.run("--golden golden train.py", 2).stderr
        assert file.read_text() == content
    assert "needs --golden" in project.run("--accept train.py", 2).stderr
    assert "a folder each" in project.run("--golden ../out train.py", 2).stderr


@pytest.mark.parametrize(
    ("way", "verdict"), [("ddp", "rounding"), ("fsdp", "rounding"), ("unsynchronised", "different")]
)
def test_two_ranks_against_one(project, way, verdict):
    project.write("train.py", RANKS)
    one = keep(project.run("--trace-ops train.py", 0), project, "a")
    launcher = "--trace-ops torchrun --standalone --nproc-per-node 2"
    answer = diff_of(one, keep(project.check(f"{launcher} train.py {way}", 0), project, "b"))
    assert answer.verdict == verdict
    assert "ranks 1 -> 2" in answer.changes
    assert verdict == "rounding" or answer.first.kind == "applied_gradient"


def test_damaged_cut_and_foreign_files(tmp_path):
    whole = (SAMPLE / "run.trace").read_bytes()
    middle = len(whole) // 2
    for content, cause in (
        (whole[:middle], "cut short"),
        (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], "damaged"),
        (whole.replace(b"\n", b"\r\n"), "line ends"),
        (whole.replace(b"trace 1", b"trace 9", 1), "needs a later amp_regress"),
        (b"", "no trace of amp_regress"),
    ):
        (tmp_path / "run.trace").write_bytes(content)
        message = diff(tmp_path, f"'{SAMPLE}' '{tmp_path}'", 2)
        assert f"{tmp_path}/run.trace" in message
        assert cause in message
    assert "/out/run.trace: cannot read" in diff(tmp_path, f"'{SAMPLE}' '{SAMPLE}/../out'", 2)


def test_no_cut_or_flipped_bit_goes_unnoticed():
    whole, chance = comparing.StoredRun(trace_of(train), "").golden(), random.Random(0)
    for at in [*range(60), *chance.sample(range(len(whole)), 300)]:
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        for content in (whole[:at], flipped):
            with pytest.raises(ValueError, match=r"^the file"):
                comparing.StoredRun(content, "the file")


def test_the_stored_sample_still_judges_its_script(project):
    project.write("accumulate.py", EXAMPLE)
    project.run(f"--golden '{SAMPLE}' accumulate.py", 0)
    project.run(f"--golden '{SAMPLE}' accumulate.py --micro-batches 2", 1)


def test_arguments_are_listed_by_flag_and_without_secrets():
    words = "data.json --lr -1e-3 --bf16 --hub_token hf_x --api-key=k a.b=1 --db sql://me:pw@host"
    assert arguments_in(words.split()) == {
        "arguments": "data.json",
        "argument --lr": "-1e-3",
        "argument --bf16": "given",
        "argument --hub_token": "(hidden)",
        "argument --api-key": "(hidden)",
        "argument a.b": "1",
        "argument --db": "sql://host",
    }
