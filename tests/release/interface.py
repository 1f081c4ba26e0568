"""Describes what the package and the program offer to their users.

To store the interface of a release, run this with that release's package on the path. It
keeps only what the release's docs show.

    python tests/release/interface.py BUILD/bin/amp_regress docs > tests/release/COMMIT.json
"""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

# Users get the other classes from functions, and never construct them.
CONSTRUCTED = ("Recorder", "Recording")
PROTOCOLS = ("__call__", "__enter__", "__exit__")

SOUND = "clip_before_unscale/emu_a100/fp32/none/off"
FAILING = "unscale_during_accumulation/emu_a100/fp16/none/dynamic"
# In this order, and in one folder.
CALLS = (
    f"--filter {SOUND} --jobs 1",
    f"--filter {SOUND} --jobs 1 --golden nowhere --out red",
    f"run {FAILING} --steps 1 --out first",
    f"run {FAILING} --steps 1 --seed 1 --out second",
    f"explain {FAILING} --steps 2",
    "diff first first",
    "diff first second",
    "report first --out merged",
    "report red --out merged",
    "--filter no_such_scenario/*",
    "--no-such-flag",
    f"run {SOUND} --resume no_such_file",
)


def parameters_of(function):
    """[name, kind, whether it may be left out] for each, or None for a compiled function."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    return [
        [each.name, each.kind.name.lower(), each.default is not each.empty]
        for each in parameters
        if each.name != "self"
    ]


def instance_attributes_of(cls):
    names = set()
    for base in cls.__mro__:
        names |= set(inspect.get_annotations(base))
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(base)))
        except (OSError, TypeError):
            continue
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    names.add(node.attr)
    return names


def python_names():
    """Each public name, with its parameters if it is a function."""
    import amp_regress

    names = {}
    for name in [*amp_regress.__all__, "__version__"]:
        value = getattr(amp_regress, name)
        is_called = inspect.isroutine(value) or name in CONSTRUCTED
        names[name] = parameters_of(value) if is_called else None
        if not inspect.isclass(value):
            continue
        for base in value.__mro__:
            if base.__module__ == "builtins" and base not in (object, BaseException):
                names[f"{name}({base.__name__})"] = None
        own = {*dir(value), *instance_attributes_of(value)} - set(dir(Exception))
        for member in sorted(own):
            if member in PROTOCOLS:
                names[f"{name}.{member}"] = None
            elif not member.startswith("_"):
                method = getattr(value, member, None)
                is_method = inspect.isfunction(method)
                names[f"{name}.{member}"] = parameters_of(method) if is_method else None
    return names


def pytest_flags():
    """Each flag of the plugin, with the values that it lists."""
    from amp_regress import pytest_plugin

    flags = {}

    def add(*spellings, choices=(), **_):
        flags.update({spelling: list(choices) for spelling in spellings})

    group = SimpleNamespace(addoption=add)
    pytest_plugin.pytest_addoption(
        SimpleNamespace(getgroup=lambda *_: group, addini=lambda *_, **__: None)
    )
    return flags


def run(program, *arguments, **options):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [os.path.realpath(program), *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def command_flags(program):
    """The flags of each command. Those of the program itself are under ""."""
    text = run(program, "--help", check=True).stdout
    commands = re.findall(r"^  (\w+)", text.partition("SUBCOMMANDS:")[2].split("\n\n")[0], re.M)
    helps = {"": text} | {each: run(program, each, "--help").stdout for each in commands}
    flags = {}
    for command, text in helps.items():
        listed = set(re.findall(r"^ {2,12}(?:-\w, +)?(--[\w-]+)", text, re.M))
        # A command's help lists every general flag, and its last words say which it takes.
        taken = set(re.findall(r"--[\w-]+", text.partition("\nBeside ")[2]))
        flags[command] = sorted(listed - set(flags.get("", ())) | taken)
    return flags


def exit_codes(program):
    with tempfile.TemporaryDirectory() as folder:
        return {call: run(program, *call.split(), cwd=folder).returncode for call in CALLS}


def cell_names(program):
    """For each "scenario/*/precision/guard/scaler", its devices."""
    devices = defaultdict(list)
    for cell in run(program, "list", "--emulate", "all", check=True).stdout.split():
        scenario, device, settings = cell.split("/", 2)
        devices[f"{scenario}/*/{settings}"].append(device)
    return dict(devices)


def shown_in(folder, interface):
    pages = " ".join(page.read_text() for page in Path(folder).rglob("*.md"))
    words = {*re.findall(r"--[\w-]+", pages), *re.findall(r"\w+", pages), *PROTOCOLS}

    def shown(entries):
        # Look for the member of "Class.member", and for the error of "Error(Base)".
        return {k: v for k, v in entries.items() if k.split("(")[0].split(".")[-1] in words}

    flags = interface["command_flags"]
    return interface | {
        "python_names": shown(interface["python_names"]),
        "pytest_flags": shown(interface["pytest_flags"]),
        "command_flags": {name: sorted(words.intersection(flags[name])) for name in flags},
    }


def as_json(interface):
    """One entry a line."""
    sections = []
    for title, entries in interface.items():
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        sections.append(f' "{title}": {{\n' + ",\n".join(lines) + "\n }")
    return "{\n" + ",\n".join(sections) + "\n}"


if __name__ == "__main__":
    released, docs = sys.argv[1:]
    described = {
        "python_names": python_names(),
        "pytest_flags": pytest_flags(),
        "command_flags": command_flags(released),
        "exit_codes": exit_codes(released),
        "cell_names": cell_names(released),
    }
    print(as_json(shown_in(docs, described)))
