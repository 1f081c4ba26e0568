"""What `--explain` verifies is the text that it prints, and that text cures the script."""

import shlex
import subprocess
import sys

import pytest
from scripts import HEAD

TWO_ROUNDED_INPUTS = (
    HEAD
    + """\
net = nn.Linear(32, 32).cuda()
optimizer = torch.optim.AdamW(net.parameters())
rates = torch.logspace(0, -2, 32).cuda()
for _ in range(4):
    times, places = torch.randint(2000, (2, 8, 1)).float().cuda()
    early = (times.bfloat16().float() * rates).sin()  # when
    near = (places.to(torch.bfloat16).float() * rates).cos()  # where
    with torch.autocast("cuda", torch.bfloat16):
        loss = net(early + near).float().pow(2).mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()"""
)

SAMPLER = (
    HEAD
    + """\
class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)
    def forward(self, x):
        energy = (x * x).mean(-1, keepdim=True)
        return self.mix(x / energy.sqrt())
net = Sampler().cuda().half()
with torch.no_grad():
    for x in 400 * torch.randn(3, 8, 4):
        net(x.cuda().half())
"""
)

CONFIGURED = (
    HEAD
    + """\
import yaml
dtype = getattr(torch, yaml.safe_load(open(sys.argv[1]))["dtype"])
net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).cuda()
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
for x in 1e5 * torch.randn(4, 4, 8):
    with torch.autocast("cuda", dtype):
        loss = net(x.cuda())[:, 0].pow(2).mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()
"""
)

LIBRARY = """\
from torch import nn
class Norm(nn.Module):
    def forward(self, x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt()
def network():
    return nn.Sequential(nn.Linear(8, 8), Norm(), nn.Linear(8, 1))
"""

USES_LIBRARY = (
    HEAD
    + """\
from shelf import network
def main():
    net = network().cuda()
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for x in 600 * torch.randn(4, 4, 8):
        with torch.autocast("cuda"):
            loss = net(x.cuda()).float().pow(2).mean()
        loss.backward(); optimizer.step(); optimizer.zero_grad()
main()
"""
)


def apply(patch, folder):
    subprocess.run(["git", "apply"], input=patch, cwd=folder, check=True, capture_output=True)


def test_one_patch_covers_all_findings_and_keeps_a_bom_crlf_and_comments(project):
    text = ("\ufeff" + TWO_ROUNDED_INPUTS).replace("\n", "\r\n")
    (project.folder / "my train.py").write_bytes(text.encode())
    result = project.run("--explain 'my train.py'", 1)
    assert project.files() == {"my train.py": text.encode()}
    (fix,) = result.answer["fixes"]
    assert (len(result.answer["findings"]), fix["remaining"]) == (2, [])
    assert fix["error_after"] < fix["error_before"] / 10
    assert "the gradient error falls from" in result.stderr
    assert "+    early = (times.float() * rates).sin()  # when\n" in result.stderr
    patch = (result.out / "fix.patch").read_bytes()
    assert patch == fix["patch"].encode()

    apply(patch, project.folder)
    expected = text.replace(".bfloat16()", "").replace(".to(torch.bfloat16)", "")
    assert project.files() == {"my train.py": expected.encode()}
    assert not (project.run("'my train.py'", 0).out / "fix.patch").exists()


def test_inference_on_a_card_without_bf16_gets_a_patch_that_casts_back(project):
    project.write("train.py", SAMPLER)
    result = project.run("--explain --emulate t4 train.py", 1)
    assert result.answer["cause"] == "result_too_large"
    assert [fix["kind"] for fix in result.answer["fixes"]] == ["fp32_lines"]
    assert "cast back" in result.answer["fixes"][0]["change"]
    assert "Verified over 3 forward passes" in result.stderr
    apply((result.out / "fix.patch").read_bytes(), project.folder)
    project.run("--emulate t4 train.py", 0)


def test_a_configuration_that_the_command_names_is_patched_as_a_copy(project):
    project.write("train.py", CONFIGURED)
    project.write("run.yaml", "# not float16 on a T4\ndtype: float16\n")
    before = project.files()
    fixes = project.run("--explain train.py run.yaml", 1).answer["fixes"]
    assert project.files() == before
    (fix,) = (each for each in fixes if each["kind"] == "bf16")
    apply(fix["patch"].encode(), project.folder)
    assert project.files() == before | {"run.yaml": b"# not float16 on a T4\ndtype: bfloat16\n"}


def test_a_setting_that_the_run_does_not_read_stays(project):
    project.write("train.py", CONFIGURED)
    project.write("run.yaml", "export:\n  dtype: float16\ndtype: float16\n")
    fixes = project.run("--explain train.py run.yaml", 1).answer["fixes"]
    (fix,) = (each for each in fixes if each["kind"] == "bf16")
    apply(fix["patch"].encode(), project.folder)
    assert project.files()["run.yaml"] == b"export:\n  dtype: float16\ndtype: bfloat16\n"


@pytest.mark.parametrize(("shell", "name"), [("sh", "$0"), ("bash", "${BASH_SOURCE[0]}")])
def test_a_patched_shell_script_finds_its_own_folder(project, shell, name):
    flagged = CONFIGURED.replace('yaml.safe_load(open(sys.argv[1]))["dtype"]', "sys.argv[2]")
    project.write("code/train.py", flagged)
    project.write("code/run.sh", f'cd "$(dirname "{name}")"\n"$1" train.py --dtype float16\n')
    fixes = project.check(f"--explain {shell} code/run.sh {sys.executable}", 1).answer["fixes"]
    (fix,) = (each for each in fixes if each["kind"] == "bf16")
    assert '+"$1" train.py --dtype bfloat16' in fix["patch"]


def test_a_patched_shell_script_keeps_the_flags_of_its_shebang(project):
    flagged = CONFIGURED.replace('yaml.safe_load(open(sys.argv[1]))["dtype"]', "sys.argv[2]")
    project.write("train.py", flagged)
    script = '#!/bin/bash -e\n[[ $- == *e* ]] || exit 3\n"$1" train.py --dtype float16\n'
    project.write("run.sh", script).chmod(0o755)
    fixes = project.check(f"--explain ./run.sh {sys.executable}", 1).answer["fixes"]
    assert any('+"$1" train.py --dtype bfloat16' in (each["patch"] or "") for each in fixes)


def test_a_configuration_that_only_another_one_names_is_patched_too(project):
    included = (
        "open(os.path.join(os.path.dirname(sys.argv[1]), open(sys.argv[1]).read().split()[1]))"
    )
    project.write("train.py", "import os\n" + CONFIGURED.replace("open(sys.argv[1])", included))
    project.write("conf/run.yaml", "include: amp.yaml\n")
    project.write("conf/amp.yaml", "dtype: float16\nrun_name: float16\n")
    project.write("conf/unused.yaml", "dtype: float16\n")
    before = project.files()
    fixes = project.run("--explain train.py conf/run.yaml", 1).answer["fixes"]
    assert project.files() == before
    (fix,) = (each for each in fixes if each["kind"] == "bf16")
    apply(fix["patch"].encode(), project.folder)
    assert project.files() == before | {"conf/amp.yaml": b"dtype: bfloat16\nrun_name: float16\n"}


def test_a_librarys_fault_gets_a_line_for_the_script_and_a_diff_for_upstream(project):
    library = project.write("site-packages/shelf.py", LIBRARY)
    project.write("train.py", "import sys; sys.path.append('site-packages')\n" + USES_LIBRARY)
    original = project.files()["train.py"]
    result = project.run("--explain --emulate t4 train.py", 1)
    ours, theirs = ((result.out / x).read_bytes() for x in ("fix.patch", "upstream.patch"))
    assert b'+    amp_regress.keep_in_fp32(net, "1")\n' in ours
    assert result.answer["upstream"]["patch"].startswith("--- a/shelf.py\n")

    apply(ours, project.folder)
    project.run("--emulate t4 train.py", 0)
    (project.folder / "train.py").write_bytes(original)
    apply(theirs, library.parent)
    project.run("--emulate t4 train.py", 0)


def test_a_librarys_own_setting_is_the_first_fix(project):
    library = LIBRARY.replace("def network():", "def network(config):\n    Norm.config = config")
    widens = "        x = x.float() if self.config.norm_in_fp32 else x\n        return x *"
    settings = "class ShelfConfig:\n    def __init__(self, norm_in_fp32=False):\n"
    settings += "        self.norm_in_fp32 = norm_in_fp32\n"
    project.write(
        "site-packages/shelf.py", library.replace("        return x *", widens) + settings
    )
    script = USES_LIBRARY.replace("import network", "import network, ShelfConfig")
    script = script.replace("network()", "network(ShelfConfig())")
    project.write("train.py", "import sys; sys.path.append('site-packages')\n" + script)
    first = project.run("--explain --emulate t4 train.py", 1).answer["fixes"][0]
    assert "+    net = network(ShelfConfig(norm_in_fp32=True)).cuda()\n" in first["patch"]


def test_a_file_that_is_not_utf8_is_named_and_a_flag_is_still_found(project):
    source = "# coding: latin-1\n# \xe9\n" + CONFIGURED.replace(
        'yaml.safe_load(open(sys.argv[1]))["dtype"]', "sys.argv[2]"
    )
    (project.folder / "train.py").write_bytes(source.encode("latin-1"))
    result = project.run("--explain train.py --dtype float16", 1)
    assert "no patch to train.py was tried, because it is not UTF-8" in result.stderr
    (fix,) = result.answer["fixes"]
    assert shlex.split(fix["command"]) == ["python", "train.py", "--dtype", "bfloat16"]
    assert (fix["patch"], (result.out / "fix.patch").exists()) == (None, False)
