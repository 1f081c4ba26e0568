"""`amp_regress check --explain` verifies its fixes by reruns that leave no trace."""

import socket
import subprocess

from scripts import HEAD, TRAINING, line_of

CHECKPOINTING = """
import os
open("log.txt", "a").write("ran\\n")
assert not os.path.exists("last.pt"), "this would resume"
torch.save(net.state_dict(), "last.pt")
"""


def fixes_in(result):
    return {fix["kind"]: fix for fix in result.answer["fixes"]}


def test_fixes_cure_the_script_and_reruns_change_no_file(project):
    source = TRAINING.replace("optimizer = ", CHECKPOINTING + "optimizer = ")
    file = project.write("train.py", source)
    result = project.run("--explain train.py 2000", 1)
    assert result.answer["cause"] == "result_too_large"
    assert result.stdout.count("finished") == 1
    assert project.files() == {"train.py": source.encode()}
    assert (result.out / "written/log.txt").read_text() == "ran\n"

    fixes = fixes_in(result)
    assert (fixes["bf16"]["file"], fixes["bf16"]["line"]) == (
        str(file),
        line_of(source, "autocast"),
    )
    assert '+    with torch.autocast("cuda", dtype=torch.bfloat16):' in fixes["bf16"]["patch"]
    assert fixes["fp32_lines"]["verified_steps"] == 12
    subprocess.run(["git", "apply", result.out / "fix.patch"], cwd=project.folder, check=True)
    assert "x = x.float()" in file.read_text()
    project.run("train.py 2000", 0)


def test_a_fixed_scale_in_a_script_that_casts_by_hand_and_asserts_its_dtype(project):
    project.write(
        "train.py",
        HEAD
        + """
import argparse
parser = argparse.ArgumentParser(); parser.add_argument("--ls", type=float, default=1)
scale = parser.parse_args().ls
class Net(nn.Linear):
    def forward(self, x):
        out = x.half() @ self.weight.half()
        assert torch.finfo(out.dtype).max == 65504
        return out.float()
net = Net(8, 8).cuda()
optimizer = torch.optim.RAdam(net.parameters())  # Its first steps grow with the scale.
for x in 3 * torch.randn(5, 4, 8):
    optimizer.zero_grad()
    net(x).pow(2).mul(scale).mean().backward()
    for p in net.parameters():
        if p.grad is not None: torch.nan_to_num(p.grad, out=p.grad)
    optimizer.step()
""",
    )
    result = project.run("--explain train.py --ls=1048576", 1)
    assert result.answer["cause"] == "scale_too_high"
    assert result.answer["notes"] == []
    typed = fixes_in(result)["fixed_scale"]["command"]
    project.run(typed.removeprefix("python "), 0)


def test_no_fix_is_claimed_where_a_rerun_does_not_fail(project):
    by_output = 'import os\ndata[7] *= 2000 if os.readlink("/dev/fd/1").endswith("stdout") else 1'
    project.write("train.py", TRAINING.replace("data[7] *= float(sys.argv[1])", by_output))
    result = project.run("--explain train.py", 1)
    assert result.answer["fixes"] == []
    assert "a rerun of the unchanged script did not fail" in result.stderr


def test_an_unseeded_script_is_compared_with_fp32_on_the_same_numbers(project):
    project.write("train.py", TRAINING.replace("torch.manual_seed(0)", ""))
    answer = project.run("--explain train.py 1", 0).answer
    assert (answer["outcome"], answer["notes"]) == ("healthy", [])


def test_a_control_that_throws_proves_nothing(project):
    check = "        assert torch.is_autocast_enabled(), 'needs AMP'\n        loss = "
    project.write("train.py", TRAINING.replace("        loss = ", check))
    result = project.run("--explain --steps 12 train.py 2000", 1)
    assert result.answer["cause"] == "result_too_large"
    assert "the rerun in fp32 threw AssertionError: needs AMP" in result.stderr


def test_reruns_side_by_side_give_the_same_answer(project):
    project.write("train.py", TRAINING.replace("net = ", "torch.set_num_threads(THREADS)\nnet = "))
    source = (project.folder / "train.py").read_text()
    answers = []
    for threads in "12":
        project.write("train.py", source.replace("THREADS", threads))
        result = project.run("--explain train.py 2000", 1)
        assert result.stderr.index("the cause is") < result.stderr.rindex("bfloat16")
        fixes = [(x["change"], x["verified_steps"], x["remaining"]) for x in result.answer["fixes"]]
        answers.append((result.answer["cause"], fixes))
    assert answers[0] == answers[1]


def test_reruns_that_need_the_same_port_do_not_spoil_each_other(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    holds_port = f"import socket, time\nheld = socket.create_server(('127.0.0.1', {port}))\n"
    source = TRAINING.replace("net = ", f"{holds_port}time.sleep(0.2)\nnet = ")
    project.write("train.py", source + "held.close()\ntorch.set_num_threads(2)")
    fixes = project.run("--explain train.py 2000", 1).answer["fixes"]
    assert [fix["kind"] for fix in fixes] == ["fp32_lines", "bf16"]


def test_a_fix_has_to_outlast_the_failure_and_not_only_an_early_harmless_overflow(project):
    project.write(
        "train.py",
        HEAD
        + """
class Saturating(nn.Linear):
    def forward(self, x):
        return torch.tanh(super().forward(x * 100) * 1e4)
class Growing(nn.Linear):
    def forward(self, x, gain):
        return (super().forward(x) * gain).float() / gain
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late = Saturating(8, 8), Growing(8, 8)
    def forward(self, x, gain):
        return self.late(self.early(x), gain)
net = Net().cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
for step, x in enumerate(torch.randn(40, 4, 8)):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = net(x, 1.0 if step < 30 else 1e6).pow(2).mean()
    loss.backward()
    optimizer.step()
""",
    )
    fixes = project.run("--explain train.py", 1).answer["fixes"]
    assert {fix["verified_steps"] for fix in fixes} == {40}
    assert all(fix["kind"] == "bf16" or "gain" in fix["change"] + fix["patch"] for fix in fixes)
