"""Gives edited code to functions that exist already: a step's, or an imported library's."""

import ast
import contextlib
import gc
import importlib
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType

from amp_regress._patches.patch import BOM, EditedFile

_IMPORTS_OF_PATCHES = ("torch", "amp_regress")


@contextlib.contextmanager
def edited_functions(files: Iterable[EditedFile]) -> Iterator[None]:
    """Only the bodies of functions change. It raises ValueError if one cannot take its new code."""
    new_code = {key: code for file in files for key, code in _changed_code(file).items()}
    everything = gc.get_objects() if new_code else []
    with contextlib.ExitStack() as undo:
        for function in [each for each in everything if type(each) is FunctionType]:
            if (code := new_code.get(_key_of(function.__code__))) is None:
                continue
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
            for name in set(_IMPORTS_OF_PATCHES) - function.__globals__.keys():
                function.__globals__[name] = importlib.import_module(name)
                undo.callback(function.__globals__.pop, name)
        del everything
        yield


def run_setup(lines: str, variables: Mapping[str, object]) -> None:
    names = {name: importlib.import_module(name) for name in _IMPORTS_OF_PATCHES}
    exec(lines, {**variables, **names})


def _key_of(code: CodeType) -> tuple[object, ...]:
    """The names tell apart the lambdas of one line."""
    arguments = code.co_varnames[: code.co_argcount]
    return code.co_filename, code.co_name, code.co_firstlineno, arguments, code.co_freevars


def _changed_code(file: EditedFile) -> dict[tuple[object, ...], CodeType]:
    def functions_of(tree: ast.Module) -> list[CodeType]:
        return list(_functions_in(compile(tree, file.path, "exec", dont_inherit=True)))

    old = functions_of(ast.parse(file.original.removeprefix(BOM)))
    closures = {(each.co_name, each.co_firstlineno): each.co_freevars for each in old}
    before, after = (
        functions_of(_fit_to_closures(each.tree(), closures))
        for each in (EditedFile.unchanged(file.path, file.original), file)
    )
    return {
        _key_of(first): new
        for first, same, new in zip(old, before, after, strict=True)
        if _content_of(same) != _content_of(new)
    }


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            if each.co_name == "<lambda>" or not each.co_name.startswith("<"):
                yield each
            yield from _functions_in(each)


def _content_of(code: CodeType) -> tuple[object, ...]:
    constants = [_content_of(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    return code.co_code, code.co_names, constants


def _fit_to_closures(
    tree: ast.Module, closures: dict[tuple[str, int], tuple[str, ...]]
) -> ast.Module:
    """A function keeps its closure and its decorators, whatever the new code says.

    So each mentions its old free variables in a dead branch, and an autocast decorator becomes the
    `with` block that it stands for.
    """
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Lambda):
            mention = _mention(closures.get(("<lambda>", node.lineno), ()))
            node.body = ast.copy_location(ast.IfExp(ast.Constant(0), mention, node.body), node.body)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            for each in node.decorator_list:
                if isinstance(each, ast.Call) and ast.unparse(each.func) == "torch.autocast":
                    block = ast.With([ast.withitem(each)], node.body)
                    node.body = [ast.copy_location(block, node.body[0])]
            mention = _mention(closures.get((node.name, first), ()))
            dead = ast.If(ast.Constant(0), [ast.Expr(mention)], [])
            node.body.append(ast.copy_location(dead, node.body[-1]))
    return ast.fix_missing_locations(tree)


def _mention(names: Iterable[str]) -> ast.expr:
    return ast.Tuple([ast.Name(name, ast.Load()) for name in names], ast.Load())
