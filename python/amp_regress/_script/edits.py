"""Changes to a script's command line or source that a person would type."""

import ast
import contextlib
import dataclasses
import linecache
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from amp_regress._observe.source_lines import shown_path
from amp_regress._script.options import Command

# A change in more places than this is nothing to type.
_MOST_PLACES = 6

_WORDS = {
    "fp16": ("fp16", "float16", "half", "16-mixed", "16-true", "FP16"),
    "bf16": ("bf16", "bfloat16", "bfloat16", "bf16-mixed", "bf16-true", "BF16"),
    "fp32": ("fp32", "float32", "float", "32-true", "32-true", "FP32"),
}


@dataclass(frozen=True)
class Replacement:
    """Within one line. The columns count bytes of UTF-8, as `ast` does."""

    file: str
    line: int
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Edit:
    words: tuple[str, ...] | None = None
    """The command's, if they change."""
    lines: tuple[tuple[str, int, str], ...] = ()
    """Each with its file, its number and its new text."""

    @staticmethod
    def of(replacements: Iterable[Replacement]) -> "Edit":
        lines: dict[tuple[str, int], bytes] = {}
        for each in sorted(replacements, key=lambda x: (x.file, x.line, -x.start)):
            place = each.file, each.line
            old = lines.get(place) or linecache.getline(*place).encode()
            lines[place] = old[: each.start] + each.text.encode() + old[each.end :]
        return Edit(lines=tuple((*place, text.decode()) for place, text in lines.items()))

    def of_command(self, command: Command) -> Command:
        return dataclasses.replace(command, words=self.words or command.words)

    def typed(self) -> str:
        if self.words is not None:
            return shlex.join(self.words)
        return "\n".join(
            f"{text.strip()}  # {shown_path(file)}:{n}" for file, n, text in self.lines
        )


class Sources:
    """The command, and the user's own files among those that it has imported."""

    def __init__(self, command: Command, files: Iterable[str]) -> None:
        self._words = command.words
        self._trees: dict[str, ast.Module] = {}
        for file in files:
            with contextlib.suppress(SyntaxError, ValueError):
                self._trees[file] = ast.parse("".join(linecache.getlines(file)))

    def precision_edits(self, old: str, new: str) -> list[Edit]:
        """Likeliest first. Only a rerun can tell whether one does what it seems to."""
        if old not in _WORDS or new not in _WORDS:
            return []
        words = dict(zip(_WORDS[old], _WORDS[new], strict=True))
        settings = self._replaced(lambda node: _precision_setting(node, words, old, new))
        casts = self._replaced(lambda node: _cast(node, words, old))
        edits = [
            self._with_arguments(lambda word: words.get(word), flags=new != "fp32"),
            self._with_option(
                lambda default: words.get(default) if isinstance(default, str) else None
            ),
            *(Edit.of(each) for each in (settings, casts, settings + casts)),
        ]
        return _typeable(edits)

    def number_edits(self, old: float, new: float) -> list[Edit]:
        text = f"{new:.17g}"

        def replace(word: object) -> str | None:
            try:
                return text if isinstance(word, str | int | float) and float(word) == old else None
            except ValueError:
                return None

        def constant(node: ast.AST) -> Iterator[tuple[ast.expr, str]]:
            if isinstance(node, ast.expr) and _number_in(node) == old:
                yield node, text

        edits = [
            self._with_arguments(replace, flags=False),
            self._with_option(replace),
            *(Edit.of([each]) for each in self._replaced(constant)[:2]),
        ]
        return _typeable(edits)

    def _with_arguments(self, replace: Callable[[str], str | None], flags: bool) -> Edit:
        def changed(argument: str) -> str:
            name, sign, value = argument.rpartition("=")
            if (new := replace(value)) is not None:
                return name + sign + new
            flag = name or value
            if flags and flag.startswith("--") and (new := replace(flag[2:])) is not None:
                return f"--{new}{sign}{value if sign else ''}"
            return argument

        words = (self._words[0], *map(changed, self._words[1:]))
        return Edit(None if words == self._words else words)

    def _with_option(self, replace: Callable[[object], str | None]) -> Edit:
        """For an option of argparse or click that was left at its default."""
        for tree in self._trees.values():
            for call in ast.walk(tree):
                match call:
                    case ast.Call(func=ast.Attribute(attr="add_argument" | "option")):
                        names = [x.value for x in call.args if isinstance(x, ast.Constant)]
                        flag = next((x for x in names if str(x).startswith("--")), None)
                        defaults = (x.value for x in call.keywords if x.arg == "default")
                        default = next(defaults, ast.Constant(None))
                        new = replace(getattr(default, "value", _number_in(default)))
                        if flag is not None and new is not None:
                            return Edit((*self._words, str(flag), new))
        return Edit()

    def _replaced(
        self, find: Callable[[ast.AST], Iterable[tuple[ast.expr | ast.keyword, str]]]
    ) -> tuple[Replacement, ...]:
        return tuple(
            Replacement(file, found.lineno, found.col_offset, found.end_col_offset or 0, text)
            for file, tree in self._trees.items()
            for node in _choices_in(tree)
            for found, text in find(node)
            if found.lineno == found.end_lineno
        )


def _typeable(edits: Iterable[Edit]) -> list[Edit]:
    useful = (x for x in edits if x.words or 0 < len(x.lines) <= _MOST_PLACES)
    return list(dict.fromkeys(useful))


def _choices_in(node: ast.AST) -> Iterator[ast.AST]:
    """Without comparisons and tables of all dtypes, which choose none."""
    is_table = isinstance(node, ast.Dict | ast.List | ast.Tuple | ast.Set) and all(
        name in ast.unparse(node).replace("bfloat16", "BF") for name in ("float16", "BF")
    )
    if not is_table and not isinstance(node, ast.Compare):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _choices_in(child)


def _precision_setting(
    node: ast.AST, words: dict[str, str], old: str, new: str
) -> Iterator[tuple[ast.expr | ast.keyword, str]]:
    match node:
        case ast.keyword(arg=name, value=ast.Constant(value=True)) if name == old:
            yield node, f"{old}=False" if new == "fp32" else f"{new}=True"
        case ast.keyword(arg="precision", value=ast.Constant(value=16 | "16")) if old == "fp16":
            yield node.value, f'"{words["16-mixed"]}"'
        case ast.keyword(arg="mixed_precision", value=ast.Constant(value=value)) if value == old:
            yield node.value, '"no"' if new == "fp32" else f'"{new}"'
        case ast.keyword(value=value) | ast.Assign(value=value) | ast.AnnAssign(value=value):
            is_choice = isinstance(value, ast.IfExp)
            for each in (value.body, value.orelse) if is_choice else (value,):  # type: ignore[union-attr]
                if isinstance(each, ast.Constant) and each.value in words:
                    yield each, f'"{words[str(each.value)]}"'


def _cast(node: ast.AST, words: dict[str, str], old: str) -> Iterator[tuple[ast.expr, str]]:
    match node:
        case ast.Attribute(value=ast.Name(id="torch"), attr=name) if name in words:
            yield node, f"torch.{words[name]}"
        case ast.Call(func=ast.Attribute(attr="half" | "bfloat16" as name), args=[]):
            method = words["half"] if name == _WORDS[old][2] else None
            end = node.func.end_col_offset or 0
            if method and node.func.end_lineno:
                line = node.func.end_lineno
                place = {"lineno": line, "end_lineno": line, "end_col_offset": end}
                yield ast.Name(name, col_offset=end - len(name), **place), method  # type: ignore[arg-type]
        case ast.Call(func=ast.Attribute(attr="autocast") | ast.Name(id="autocast")):
            given = {each.arg for each in node.keywords}
            is_off = ast.unparse(node).endswith("enabled=False)")
            if old == "fp16" and "dtype" not in given and len(node.args) < 2 and not is_off:
                dtype = ast.keyword("dtype", ast.Name(f"torch.{words['float16']}"))
                yield node, ast.unparse(ast.Call(node.func, node.args, [*node.keywords, dtype]))


def _number_in(node: ast.AST) -> float | None:
    """Also for 2**20."""
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.BinOp(ast.Constant(2), ast.Pow(), ast.Constant(int(exponent))) if exponent < 100:
            return float(2**exponent)
    return None
