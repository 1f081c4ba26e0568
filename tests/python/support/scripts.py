"""Runs a check in a forked process, and its command in another, which saves PyTorch's import."""

import atexit
import functools
import json
import multiprocessing
import os
import shlex
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["amp_regress", "amp_regress._script.gpu_list", "amp_regress._script.command"]
)

HEAD = """\
import sys, torch
from torch import nn
torch.manual_seed(0)
"""

TRAINING = (
    HEAD
    + """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.square, self.head = nn.Linear(8, 8), Square(), nn.Linear(8, 1)
    def forward(self, x):
        return self.head(self.square(self.stem(x)))
class Square(nn.Module):
    def forward(self, x):
        return (x * x).clamp_min(1).log()
net = Net().cuda()
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
scaler = torch.amp.GradScaler(init_scale=64)
data = torch.randn(12, 4, 8)
data[7] *= float(sys.argv[1])
for step, x in enumerate(torch.utils.data.DataLoader(data, batch_size=None)):
    optimizer.zero_grad()
    with torch.autocast("cuda", dtype=torch.float16):
        loss = (net(x.cuda()) - 1).pow(2).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print("step", step)
print("finished")
"""
)
"""With the argument 1 it is sound, and with 2000 the square overflows in step 7."""


def line_of(source, text):
    (number,) = (n for n, line in enumerate(source.splitlines(), 1) if text in line)
    return number


@functools.cache
def _server():
    from amp_regress._script import sandbox
    from amp_regress._script.processes.server import Server

    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    environment = os.environ | sandbox.preload()
    server = Server(Path(folder.name, "server"), sys.executable, environment, [], "a100")
    while server.is_starting:
        time.sleep(0.05)
    return server


def _main(folder, words, environment, server):
    from amp_regress._script import command

    os.chdir(folder / "project")
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.exit(command.main(words, server))


class Project:
    def __init__(self, tmp_path):
        self._outer, self.folder = tmp_path, tmp_path / "project"
        self.folder.mkdir()

    def write(self, name, source):
        file = self.folder / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(textwrap.dedent(source))
        return file

    def files(self):
        paths = (each for each in self.folder.rglob("*") if each.is_file())
        return {str(each.relative_to(self.folder)): each.read_bytes() for each in paths}

    def run(self, arguments, status, is_cold=False, **environment):
        """`amp_regress python`."""
        server = None if is_cold else _server().address
        return self._call("python", arguments, status, environment, server)

    def check(self, arguments, status, is_cold=False, **environment):
        """`amp_regress check`. A cold one imports PyTorch in each process, as a user's does."""
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        server = None if is_cold else _server().address
        return self._call("check", arguments, status, environment, server)

    def _call(self, command, arguments, status, environment, server):
        out = self._outer / "out"
        words = [command, "--out", str(out), *shlex.split(arguments)]
        process = _forks.Process(target=_main, args=(self._outer, words, environment, server))
        process.start()
        process.join()
        stdout, stderr = ((self._outer / name).read_text() for name in ("stdout", "stderr"))
        assert process.exitcode == status, stderr
        file = out / "explain.json"
        answer = json.loads(file.read_text()) if file.exists() else None
        return SimpleNamespace(stdout=stdout, stderr=stderr, answer=answer, out=out)
