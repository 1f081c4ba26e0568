import json
import os
import shlex
import subprocess

SMALL = "small/emu_a100/fp16/none/dynamic"


class Program:
    def __init__(self, file, folder):
        self.file = file
        self.folder = folder

    def start(self, arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        # The tests name emulated cells, so a machine's own GPU is hidden from them.
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
        command = [self.file, *shlex.split(arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=env, text=True, **options)

    def __call__(self, arguments, status=0, env=None, **options):
        process = self.start(arguments, env, **options)
        stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == status, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def results(self, folder="out"):
        return json.loads((self.folder / folder / "results.json").read_text())

    def cells(self, folder="out"):
        return {cell["id"]: cell for cell in self.results(folder)["cells"]}

    def cell(self, arguments, status=0, env=None):
        """The one entry of results.json."""
        self(f"{arguments} --out out", status, env)
        (cell,) = self.cells().values()
        return cell
