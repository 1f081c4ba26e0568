"""Follows a statement's values back to where they were made. It is a guess, which a rerun tests."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from amp_regress._observe.source_lines import owner_of
from amp_regress._patches.project import Project
from amp_regress._patches.source import Node, Source, name_of, receiver_of, string_in

_MOST_ORIGINS = 80
_DEEPEST = 6
# These give the same memory, so a write to their result is one to their receiver.
_VIEWS = {"detach", "diagonal", "flatten", "narrow", "reshape", "squeeze", "t", "unsqueeze", "view"}


class Origin(NamedTuple):
    source: Source
    node: Node
    depth: int
    """The assignments between it and the statement."""
    is_narrow: bool
    """What it gave was seen to be 16-bit."""


def references_in(source: Source, node: Node) -> list[Node]:
    """What it reads, such as `x`, `self.bias` and `state["step"]`, and each part of those."""
    found: list[Node] = []
    for name in source.all(cst.Name, node):
        parent = source.parent(name)
        is_label = getattr(parent, "attr", None) is name or getattr(parent, "keyword", None) is name
        each: Node | None = None if is_label else name
        while each is not None:
            if not is_assigned(source, each):
                found.append(each)
            outer = source.parent(each)
            goes_on = isinstance(outer, cst.Attribute | cst.Subscript)
            each = outer if goes_on and getattr(outer, "value", None) is each else None
    return found


def is_assigned(source: Source, node: Node) -> bool:
    outer = source.parent(node)
    if isinstance(outer, cst.Element):
        return is_assigned(source, source.parent(outer) or outer)
    kinds = cst.AssignTarget | cst.AnnAssign | cst.For | cst.CompFor | cst.Param | cst.AsName
    return isinstance(outer, kinds) and node in (
        getattr(outer, "target", None),
        getattr(outer, "name", None),
    )


def is_written(source: Source, node: Node) -> bool:
    """Whether its memory changes here, so that a copy in fp32 would swallow the write."""
    outer = source.parent(node)
    match outer:
        case cst.AugAssign(target=target):
            return target is node
        case cst.Subscript():
            return is_assigned(source, outer) or is_written(source, outer)
        case cst.Attribute(attr=cst.Name(value=name)):
            call = source.parent(outer)
            if receiver_of(call) is not node or call is None:
                return is_assigned(source, outer) or is_written(source, outer)
            return _is_in_place(name) or (name in _VIEWS and is_written(source, call))
        case cst.Arg(keyword=keyword):
            call = source.parent(outer)
            if not isinstance(call, cst.Call):
                return False
            owner = receiver_of(call)
            is_function = owner is None or source.text_of(owner).split(".")[0] in (
                "torch",
                "nn",
                "F",
            )
            is_first = is_function and call.args[0] is outer and _is_in_place(name_of(call))
            # Whoever drops a call's result has made it for what it does to its arguments.
            is_procedure = isinstance(source.parent(call), cst.Expr)
            return (
                name_of(keyword) == "out"
                or is_first
                or (is_procedure and not _is_in_place(name_of(call)))
            )
    return False


def origins_of(project: Project, source: Source, node: Node, of_state: bool) -> Iterator[Origin]:
    """Nearest first, from the node itself on. Only `of_state` does it look into modules."""
    waiting, seen = collections.deque([Origin(source, node, 0, False)]), {node}
    while waiting and len(seen) < _MOST_ORIGINS:
        yield (origin := waiting.popleft())
        here = origin.source
        references = references_in(here, origin.node) if origin.depth < _DEEPEST else []
        for reference in sorted(references, key=lambda each: not is_written(here, each)):
            value = here.value_of(reference)
            if value is not None and value.is_module and not of_state:
                continue
            is_narrow = value is not None and value.is_narrow
            for there, made in _definitions_of(project, here, reference, of_state):
                if made not in seen:
                    seen.add(made)
                    waiting.append(Origin(there, made, origin.depth + 1, is_narrow))


def _definitions_of(
    project: Project, source: Source, reference: Node, of_state: bool
) -> Iterator[tuple[Source, Node]]:
    name = _key_in(reference) or name_of(reference)
    if getattr(source.parent(reference), "func", None) is reference:
        owner = receiver_of(source.parent(reference))
        if owner is None or name_of(owner) == "self":
            yield from ((source, each) for each in _results_of(source, name, of_state))
    elif not isinstance(reference, cst.Name):
        yield from ((source, each) for each in _members_called(source, name) if name)
    else:
        scope = source.scope_of(reference)
        made = _bindings_of(source, name, scope, reference)
        yield from ((source, each) for each in made)
        if not isinstance(scope, cst.Module) and name in map(name_of, _parameters(source, scope)):
            caller = project.first.callers.get((source.file.path, _line_in(project, source, scope)))
            is_same_owner = caller and owner_of(caller[0]) == owner_of(source.file.path)
            if is_same_owner and name != "self" and (call := project.statement_at(caller)):
                yield call
            return
        while not made and not isinstance(scope, cst.Module):
            scope = source.scope_of(scope)
            made = _bindings_of(source, name, scope, None)
            yield from ((source, each) for each in made)


def _parameters(source: Source, function: cst.FunctionDef | cst.Lambda) -> list[cst.Name]:
    return [each.name for each in source.all(cst.Param, function.params)]


def _line_in(project: Project, source: Source, function: Node) -> int:
    """One that ran."""
    lines = source.lines_of(function)
    return next((each for each in lines if (source.file.path, each) in project.first.callers), 0)


def _assignments(source: Source, within: Node) -> Iterator[tuple[Node, Node]]:
    """Each target with its value."""

    def paired(target: Node, value: Node) -> Iterator[tuple[Node, Node]]:
        if not isinstance(target, cst.Tuple | cst.List):
            yield target, value
            return
        values = [each.value for each in value.elements] if isinstance(value, cst.Tuple) else []
        if len(values) != len(target.elements):
            values = [value] * len(target.elements)  # type: ignore[list-item]
        for element, each in zip(target.elements, values, strict=True):
            yield from paired(element.value, each)

    for node in source.all(Node, within):  # type: ignore[type-abstract]
        match node:
            case cst.Assign(targets=targets, value=value):
                yield from (pair for each in targets for pair in paired(each.target, value))
            case cst.AnnAssign(target=target, value=cst.BaseExpression() as value):
                yield target, value
            case cst.For(target=target, iter=value) | cst.CompFor(target=target, iter=value):
                yield from paired(target, value)
            case cst.Expr(value=cst.Call() as call) if name_of(call) in ("to", "half", "bfloat16"):
                yield receiver_of(call) or call, call  # It casts a module in place.


def _bindings_of(source: Source, name: str, scope: Node, use: Node | None) -> list[Node]:
    """The latest ahead of the use come first. Branches may hide all but one, so three are taken."""
    made = [
        value
        for target, value in _assignments(source, scope)
        if isinstance(target, cst.Name)
        and target.value == name
        and source.scope_of(target) is scope
    ]
    if use is not None:
        start = source.span_of(use)[0]
        made = [each for each in made if source.span_of(each)[1] <= start]
    return made[::-1][:3]


def _members_called(source: Source, name: str) -> Iterator[Node]:
    """An attribute or an item of any object in the file, by its name alone."""
    for target, value in _assignments(source, source.module):
        if not isinstance(target, cst.Name) and name == (_key_in(target) or name_of(target)):
            yield value
    for call in source.calls("register_buffer", "setdefault"):
        if len(call.args) > 1 and string_in(call.args[0].value) == name:
            yield call.args[1].value
    yield from (each.value for each in source.all(cst.DictElement) if string_in(each.key) == name)


def _results_of(source: Source, name: str, of_state: bool) -> Iterator[Node]:
    for function in (x for x in source.all(cst.FunctionDef) if x.name.value == name):
        yield from (each.value for each in source.all(cst.Return, function) if each.value)
    for kind in (x for x in source.all(cst.ClassDef) if of_state and x.name.value == name):
        for function in (
            x for x in source.all(cst.FunctionDef, kind) if name_of(x.name) == "__init__"
        ):
            yield from source.all(cst.SimpleStatementLine, function)


def _key_in(node: Node | None) -> str | None:
    match node:
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=key))]):
            return string_in(key)
    return None


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
