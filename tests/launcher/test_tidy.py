"""How GCC's compile commands reach clang-tidy."""

import json
import subprocess
import sys

import pytest
from stub_machine import ROOT

COMPILER = """#!/bin/sh
if [ "$1" = -print-sysroot ]; then echo /sysroot; else echo " $(dirname "$0")/c++" >&2; fi
"""
CLANG_TIDY = """#!/bin/sh
cp "$3/compile_commands.json" "$(dirname "$0")/seen.json"
! grep finding "$4"
"""


@pytest.fixture
def tidy(tmp_path):
    for name, text in (("g++", COMPILER), ("clang-tidy", CLANG_TIDY)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "c++").mkdir()
    flags = '-Werror -Winvalid-pch -include "a build/cmake_pch.hxx" -include mine.h -c a.cpp'
    entry = {"directory": ".", "file": f"{tmp_path}/a.cpp", "command": f"{tmp_path}/g++ {flags}"}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry, entry]))

    def run(name, text=""):
        (tmp_path / name).write_text(text)
        options = ["--clang-tidy", tmp_path / "clang-tidy", "--build", tmp_path, "--jobs", "1"]
        command = [sys.executable, ROOT / "ci/lib/tidy.py", *options, tmp_path / name]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_clang_gets_gccs_library_but_not_its_precompiled_header(tidy, tmp_path):
    assert tidy("a.cpp").returncode == 0
    (entry,) = json.loads((tmp_path / "seen.json").read_text())
    assert entry["arguments"][:-1] == [
        *("clang++", "-include", "mine.h", "-c", "a.cpp"),
        f"-stdlib++-isystem{tmp_path}/c++",
        "--sysroot=/sysroot",
    ]


def test_a_finding_is_shown_and_fails(tidy):
    result = tidy("a.cpp", "a finding")
    assert (result.returncode, result.stdout) == (1, "a finding\n")


def test_a_file_that_nothing_compiles_fails(tidy):
    result = tidy("forgotten.cpp")
    assert result.returncode == 1
    assert "no CMake target compiles" in result.stdout


def test_a_whole_batch_is_checked_as_one_and_part_of_one_alone(tidy, tmp_path):
    batch = tmp_path / "Unity/unity_0.cxx"
    batch.parent.mkdir()
    entry = {"directory": ".", "file": str(batch), "command": f"{tmp_path}/g++ -c {batch}"}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))

    batch.write_text(f'#include "{tmp_path}/a.cpp"\n// a finding in the batch\n')
    assert tidy("a.cpp").stdout == "// a finding in the batch\n"
    batch.write_text(f'#include "{tmp_path}/a.cpp"\n#include "{tmp_path}/b.cpp"\n// a finding\n')
    assert tidy("a.cpp", "its own finding").stdout == "its own finding\n"
