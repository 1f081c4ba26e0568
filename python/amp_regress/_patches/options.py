"""Changes to a command's options: its own words, its configuration files, and its defaults."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import libcst as cst

from amp_regress._observe.source_lines import owner_of
from amp_regress._patches.patch import CONFIGS
from amp_regress._patches.project import Change, Project
from amp_regress._patches.source import Edit, keyword_of, string_in

NewValue = Callable[[str, str], str | None]
"""Takes an option's name and its value, and gives another value or None."""
NewFlag = Callable[[str], str | None]
"""Takes the name of a switch that is on, and gives another, or "" to have it off, or None."""

# These may be called "fp16", and choose no precision.
_LABEL = re.compile(r"(dir|file|folder|name|out|output|path|revision|tag|variant)$", re.IGNORECASE)
# As in `--dtype float16`, `precision: 16-mixed`, `"dtype": "float16"` and `DTYPE=float16`.
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?(?:[ \t]*[:=][ \t]*|[ \t]+)["']?(?=([\w.+-]+))"""
)
# As in `--fp16`, `fp16: true`, and DeepSpeed's `"fp16": {"enabled": true}`.
_IS = r"""[ \t]*[:=]\s*(?:\{\s*"enabled":\s*)?"""
_OFF_FOR = {"true": "false", "True": "False", "TRUE": "FALSE", "yes": "no", "on": "off"}
_ON, _OFF = "|".join(_OFF_FOR), "|".join(_OFF_FOR.values())
_SWITCH = re.compile(
    rf"""--(\w+)\b(?:[ =]([Tt]rue)\b|(?![ =]?[Ff]alse|[-=]))|\b(\w+)["']?{_IS}({_ON})\b"""
)
_MOST_TRIED_ALONE = 3
_OPPOSITE = _OFF_FOR | {off: on for on, off in _OFF_FOR.items()}


def with_options(
    project: Project, text: str, new_value: NewValue, new_flag: NewFlag = lambda name: None
) -> Iterator[Change]:
    if project.words is None:
        return

    def new_setting(name: str, value: str) -> str | None:
        return None if _LABEL.search(name) else new_value(name, value)

    words = _changed_words(project.words, new_setting, new_flag)
    new_words = words if words != project.words else None
    named = _named_configs(project.words)
    settings = list(_edits_of_configs(project, named, new_setting, new_flag))
    edits = [edit for setting in settings for edit in setting]
    if new_words or edits:
        yield from (Change(text, each, new_words) for each in _smallest_first(settings))
    others = [each for each in _configs_read(project) if each not in named]
    if more := list(_edits_of_configs(project, others, new_setting, new_flag)):
        yield from (Change(text, [*edits, *each], new_words) for each in _smallest_first(more))
    given = {word.partition("=")[0] for word in project.words}
    for flag, default in _defaults_in(project):
        if flag not in given and (new := new_setting(flag, default)) is not None:
            yield Change(text, words=(*project.words, flag, new))


def _smallest_first(settings: list[list[Edit]]) -> Iterator[list[Edit]]:
    """A file may have settings that this run never reads, such as the dtype of an export."""
    if 1 < len(settings) <= _MOST_TRIED_ALONE:
        yield from settings
    yield [edit for setting in settings for edit in setting]


def _changed_words(old: tuple[str, ...], new_value: NewValue, new_flag: NewFlag) -> tuple[str, ...]:
    words: list[str | None] = list(old)
    for index, word in enumerate(old):
        name, sign, value = word.rpartition("=")
        previous, following = old[index - 1] if index else "", "".join(old[index + 1 : index + 2])
        is_on = word.startswith("--") and "false" not in (value.lower(), following.lower())
        if (sign or previous.startswith("-")) and (new := new_value(name or previous, value)):
            words[index] = name + sign + new
        elif is_on and (other := new_flag((name or word)[2:])) is not None:
            words[index] = f"--{other}{sign}{value if sign else ''}" if other else None
            if not other and following.lower() == "true":
                words[index + 1] = None
    return tuple(word for word in words if word is not None)


def _named_configs(words: tuple[str, ...]) -> list[str]:
    names = (word.rpartition("=")[2] for word in words)
    files = (x for x in names if x.endswith((*CONFIGS, ".sh")) and os.path.isfile(x))  # noqa: PTH113
    return list(dict.fromkeys(map(os.path.realpath, files)))


def _configs_read(project: Project) -> list[str]:
    """The project's own, as Hydra finds them. What lies beside weights describes those."""
    found = []
    for path in sorted(Path(x) for x, is_input in project.first.configs.items() if is_input):
        parts = path.relative_to(Path.cwd()).parts if path.is_relative_to(Path.cwd()) else (".",)
        is_own = owner_of(str(path)) == "user" and not any(x.startswith(".") for x in parts)
        weights = (x for kind in ("*.safetensors", "*model.bin") for x in path.parent.glob(kind))
        if is_own and path.is_file() and not (path.suffix == ".json" and any(weights)):
            found.append(str(path))
    return found


def _edits_of_configs(
    project: Project, names: list[str], new_value: NewValue, new_flag: NewFlag
) -> Iterator[list[Edit]]:
    """One list for each setting."""
    for name in names:
        if (file := project.file(name)) is None:
            continue
        # A comment keeps its length, and so all else its place.
        text = re.sub(r"(?m)(^|(?<=\s))#.*", lambda each: " " * len(each[0]), file.text)
        for found in _SETTING.finditer(text):
            if (new := new_value(found[1], found[2])) is not None:
                # YAML would read a bare `no` as false.
                is_bare = name.endswith(("yaml", "yml")) and text[found.end() - 1] not in "\"'"
                quoted = f'"{new}"' if is_bare and new == "no" else new
                yield [Edit(file.path, *found.span(2), quoted)]
        for found in _SWITCH.finditer(text):
            switch, value = (1, 2) if found[1] else (3, 4)
            if (other := new_flag(found[switch])) is None:
                continue
            off = re.search(rf"""\b{other}["']?{_IS}({_OFF})\b""", text) if other else None
            if other and not off:
                yield [Edit(file.path, *found.span(switch), other)]
            elif found[value]:
                turned_on = [Edit(file.path, *off.span(1), _OPPOSITE[off[1]])] if off else []
                yield [Edit(file.path, *found.span(value), _OPPOSITE[found[value]]), *turned_on]
            else:
                yield [Edit(file.path, *found.span(), "")]


def _defaults_in(project: Project) -> Iterator[tuple[str, str]]:
    """Of argparse's and click's options."""
    for source in project.sources_with(r"add_argument\(|\.option\("):
        for call in source.calls("add_argument", "option"):
            names = (string_in(each.value) or "" for each in call.args if each.keyword is None)
            flag = next((name for name in names if name.startswith("--")), None)
            default = keyword_of(call, "default")
            if flag is not None and default is not None:
                number = number_in(default)
                yield flag, string_in(default) or ("" if number is None else f"{number:.17g}")


def number_in(node: cst.CSTNode) -> float | None:
    """Also for 2**20."""
    match node:
        case cst.Integer() | cst.Float():
            return node.evaluated_value
        case cst.BinaryOperation(left=left, operator=cst.Power(), right=cst.Integer() as exponent):
            is_scale = number_in(left) == 2 and exponent.evaluated_value < 100
            return float(2**exponent.evaluated_value) if is_scale else None
    return None
