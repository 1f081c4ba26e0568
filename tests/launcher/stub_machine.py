"""A copy of the project's scripts, on a machine where every tool that they drive is a stub."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STUB = Path(__file__).with_name("stub_program.sh")
REAL_PROGRAMS = (
    "bash cat cut dirname env flock git grep head ln mkdir mv readlink realpath rm sed sha256sum "
    "sleep stat tail tee timeout touch tr"
)


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "a checkout"
        self.stubs = folder / "stubs"
        self.stubs.mkdir()
        (self.stubs / "calls").touch()
        shutil.copytree(ROOT / "ci", self.root / "ci")
        shutil.copytree(ROOT / ".ci", self.root / ".ci")
        for name in ("amp_regress", "environment.yml", ".gitignore"):
            shutil.copy(ROOT / name, self.root)
        for name in REAL_PROGRAMS.split():
            (self.stubs / name).symlink_to(shutil.which(name))
        for name in ("cmake", "ninja", "ctest"):
            self.install(name)
        self.install("nproc", output="1")

    def install(self, name, output=None):
        if not (self.stubs / name).exists():
            (self.stubs / name).symlink_to(STUB)
        if output is not None:
            (self.stubs / f"{name}.output").write_text(output + "\n")

    def uninstall(self, name):
        (self.stubs / name).unlink()

    def make_fail(self, name, status=1):
        (self.stubs / f"{name}.fails").write_text(str(status))

    def repair(self, name):
        (self.stubs / f"{name}.fails").unlink()

    def make_slow(self, name, seconds):
        (self.stubs / f"{name}.delay").write_text(str(seconds))

    def make_libtorch(self, path):
        for name in ("lib/libtorch_cpu.so", "include/ATen/ATen.h"):
            file = self.folder / path / name
            file.parent.mkdir(parents=True)
            file.touch()
        return self.folder / path

    def start(self, *arguments, script="amp_regress", **variables):
        return subprocess.Popen(
            [self.root / script, *arguments],
            cwd=self.folder,
            env={"PATH": str(self.stubs), "STUBS": str(self.stubs), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, stdin="", **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(stdin, timeout=60)
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def calls(self, name):
        """The arguments of each call so far."""
        records = [line.split("\t") for line in (self.stubs / "calls").read_text().splitlines()]
        return [record[1:-1] for record in records if record[0] == name]

    def recorded(self, name):
        return (self.stubs / name).read_text().strip()
