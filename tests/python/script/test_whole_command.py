"""`amp_regress check` follows a command everywhere, and calls nothing healthy that it missed."""

import subprocess
import sys

import psutil
import pytest
from scripts import HEAD, line_of

LOOP = (
    HEAD
    + """\
import os
def train(size, steps=3):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        with torch.autocast("cuda", dtype=torch.float16):
            loss = (model(size * torch.randn(4, 8).cuda()).float() / size).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
def rank_trains(rank): train(1e6 if rank else 1)
"""
)
SIZED = LOOP + "train(float(sys.argv[1]))\n"
FAULT = line_of(LOOP, "loss = ")
MAIN = "if __name__ == '__main__':\n    train(1)\n    "
CHILD = "child = multiprocessing.get_context({!r}).Process(target=train, args=[1e6]); child.start()"

ELSEWHERE = {
    "thread": "import threading; threading.Thread(target=train, args=[1e6]).start()",
    "daemon thread": "import threading; done = threading.Event()\n    threading.Thread("
    "daemon=True, target=lambda: (train(1e6), done.set(), threading.Event().wait())).start()"
    "; done.wait()",
    "pool of threads": "import concurrent.futures as f; f.ThreadPoolExecutor().submit(train, 1e6)",
    "fork": "import multiprocessing; " + CHILD.format("fork"),
    "spawn": "import multiprocessing; " + CHILD.format("spawn"),
    "pool that is terminated": "import multiprocessing\n    with multiprocessing.Pool(1) as pool: "
    "pool.map(train, [1e6])",
    "mp.spawn": "torch.multiprocessing.spawn(rank_trains, nprocs=2)",
    "exec": "os.execv(sys.executable, [sys.executable, 'sized.py', '1e6'])",
    "subprocess": "import subprocess; subprocess.run([sys.executable, 'sized.py', '1e6'])",
    "system": "os.environ['PYTHONPATH'] = '.'; os.system('python sized.py 1e6')",
}


@pytest.mark.parametrize("where", ELSEWHERE)
def test_a_fault_is_found_wherever_it_is(project, where):
    project.write("sized.py", SIZED)
    project.write("train.py", LOOP + MAIN + ELSEWHERE[where])
    assert project.check("python train.py", 1).answer["first_fault"]["line"] == FAULT


def test_a_thread_that_is_older_than_the_import_is_followed(project):
    project.write("loop.py", LOOP)
    project.write(
        "train.py",
        """
        import threading
        (loader := threading.Thread(target=__import__, args=["torch"])).start(); loader.join()
        import loop; loop.train(1e6)
        """,
    )
    assert project.check("python train.py", 1, is_cold=True).answer["first_fault"]["line"] == FAULT


@pytest.mark.parametrize(
    "line",
    [
        "PYTHONPATH=. python train.py 1e6",
        'env -i AMP_REGRESS_BUILD="$AMP_REGRESS_BUILD" "$(which python)" -um train 1e6',
        "(sleep 0.2; python train.py 1e6) &",
        "python train.py 1 && python train.py 1e6 | cat",
    ],
)
def test_a_shell_script_is_followed(project, line):
    project.write("train.py", SIZED)
    project.write("run.sh", line)
    assert project.check("bash run.sh", 1).answer["first_fault"]["line"] == FAULT


def test_the_second_run_of_a_shell_script_gets_its_fix(project):
    project.write("train.py", SIZED)
    project.write("run.sh", "python train.py 1\npython train.py 1e6\n")
    before = project.files()
    answer = project.check("--explain bash run.sh", 1).answer
    assert answer["cause"] == "result_too_large"
    assert any("dtype=torch.bfloat16" in fix["patch"] for fix in answer["fixes"])
    assert project.files() == before


def test_torchrun_gets_one_verdict_and_no_traceback_of_its_own(project):
    project.write("train.py", LOOP + "train(1)\nassert os.environ['RANK'] == '0', 'no data'\n")
    result = project.check("torchrun --standalone --nproc-per-node 2 train.py", 1, is_cold=True)
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.count("amp_regress: the script failed") == 1
    assert "AssertionError: no data" in result.stderr.rpartition("amp_regress: ")[2]


def test_steps_ends_the_whole_command_and_leaves_no_process(project):
    stubborn = "while True:\n    try: train(1)\n    except: pass\n"
    project.write("train.py", LOOP + stubborn)
    project.write("run.sh", "setsid sleep 987.25 &\npython train.py\necho next line\n")
    result = project.check("--steps 2 bash run.sh", 0)
    assert (result.stdout, result.answer["steps"]) == ("", 2)
    commands = [each.info["cmdline"] for each in psutil.process_iter(["cmdline"])]
    assert ["sleep", "987.25"] not in commands


def test_forward_passes_ahead_of_training_do_not_use_up_the_steps(project):
    project.write("train.py", SIZED)
    forward = "model = nn.Linear(2, 2).cuda()\nfor _ in range(1010): model(torch.ones(2).cuda())\n"
    project.write("embed.py", HEAD + forward + "open('size', 'w').write('1e6')")
    result = project.check("--steps 2 sh -c 'python embed.py; python train.py $(cat size)'", 1)
    assert result.answer["first_fault"]["line"] == FAULT


def test_os_exit_runs_no_finally(project):
    project.write("train.py", LOOP + "try: train(1e6); os._exit(0)\nfinally: open('saved', 'w')")
    assert project.check("--write python train.py", 1).answer["first_fault"]["line"] == FAULT
    assert list(project.files()) == ["train.py"]


@pytest.mark.parametrize(
    ("rest", "command", "reason"),
    [
        ("try: torch.ones(1, device='cuda:5')\nexcept Exception: pass", "", "caught a refusal"),
        ("torch.ones(1, device='cuda:5')", "", "cannot be checked here at train.py"),
        ("os.kill(os.getpid(), 9)", "sh -c 'python train.py; true'", "a process was killed"),
        ("", "sh -c 'python train.py; python -I idle.py'", "could not be followed"),
        ("", "sh -c 'python train.py; python broken.py | cat'", "broken.py ended with KeyError"),
    ],
    ids=["caught", "uncaught", "killed", "isolated", "hidden crash"],
)
def test_training_that_was_not_seen_is_not_healthy(project, rest, command, reason):
    project.write("idle.py", "import torch")
    project.write("broken.py", "import torch; {}['data']")
    project.write("train.py", LOOP + "train(1)\n" + rest)
    answer = project.check(command or "python train.py", 2).answer
    assert reason in answer["unseen"]


def test_training_on_the_cpu_is_not_healthy_after_a_warm_up_on_the_gpu(project):
    warm_up = "torch.ones(2, 2).cuda() @ torch.ones(2, 2).cuda()\n"
    project.write("train.py", LOOP.replace(".cuda()", "") + warm_up + "train(1e6)")
    assert "on the CPU" in project.check("python train.py", 2).answer["unseen"]


def test_a_busy_monitor_in_the_background_is_ended_and_named(project):
    project.write("train.py", SIZED)
    project.write("run.sh", "while true; do sleep 0.2; done &\npython train.py 1")
    assert "left `sh run.sh` running" in project.check("sh run.sh", 0).answer["not_checked"][0]


def test_a_launcher_that_is_out_of_reach_only_starts_with_write(project):
    project.write("bin/sbatch", "#!/bin/sh\necho submitted").chmod(0o755)
    refused = project.check("bin/sbatch job.sh", 2)
    assert (refused.stdout, "so it was refused" in refused.answer["unseen"]) == ("", True)
    assert project.check("--write bin/sbatch job.sh", 2).stdout == "submitted\n"


def test_a_stand_in_is_named(project):
    project.write("train.py", LOOP + "from flash_attn import flash_attn_func\ntrain(1)")
    assert "flash_attn" in "".join(project.check("python train.py", 0).answer["not_checked"])


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("python -c 'import no_such_package' 2>/dev/null; python train.py 1", 0),
        ("python caught.py 1", 0),
        ("python train.py 1; exit 3", 1),
        ("python failing.py 1; true", 1),
    ],
)
def test_only_a_failure_that_matters_counts(project, command, status):
    project.write("train.py", SIZED)
    project.write("caught.py", SIZED + "try: sys.exit(1)\nexcept SystemExit: pass")
    project.write("failing.py", SIZED + "sys.exit(4)")
    project.write("run.sh", command)
    assert (project.check("sh run.sh", status).answer["outcome"] == "error") == bool(status)


def test_another_sitecustomize_still_runs(project):
    project.write("site/sitecustomize.py", "print('ours')")
    command = "sh -c 'PYTHONPATH=site python -c \"import sitecustomize as s; print(s.__file__)\"'"
    assert project.check(command, 2, is_cold=True).stdout.split() == [
        "ours",
        str(project.folder / "site/sitecustomize.py"),
    ]


def test_each_gpu_starts_from_the_same_files_and_only_the_first_writes(project):
    counting = "print(open('runs').read()); open('runs', 'a').write('+')\n"
    project.write("train.py", LOOP + counting + "train(1)")
    project.write("runs", "0")
    assert project.check("--write --emulate t4,a100 python train.py", 0).stdout == "0\n0\n"
    assert project.files()["runs"] == b"0+"


def test_private_files_are_named_and_no_earlier_ones_are_lost(project):
    project.write("train.py", LOOP + "train(1); open('model.pt', 'w').write(sys.argv[1])")
    project.write("model.pt", "good")
    project.check("python train.py first", 0)
    result = project.check("python train.py second", 0)
    assert "Written to private copies: model.pt." in result.stderr
    kept = [(result.out / name / "model.pt").read_text() for name in ("written", "written.2")]
    assert (kept, project.files()["model.pt"]) == (["first", "second"], b"good")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["torchrun", "--nproc-per-node", "2", "a b.py"], "torchrun --nproc-per-node 2 'a b.py'"),
        (["uv", "run", "train.py"], "uv run train.py"),
        (["--explain", "accelerate", "launch", "x.py"], "--explain accelerate launch x.py"),
        (["train.py", "--seed", "x"], "python train.py --seed x"),
    ],
)
def test_a_bare_command_through_the_program_gets_the_line_to_type(build, words, advice):
    done = subprocess.run([build / "bin/amp_regress", *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (2, f"  amp_regress check {advice}")


def test_a_missing_command_is_refused_before_pytorch_loads():
    words = [sys.executable, "-X", "importtime", "-m", "amp_regress", "check", "no_such_program"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, "torch._C" in done.stderr) == (2, False)
    assert done.stderr.endswith("amp_regress: no_such_program: no such command\n")
