"""Edits for a rerun that raised because a value in fp32 has met a 16-bit one."""

import itertools
import re
from collections.abc import Iterator, Mapping

import libcst as cst

from amp_regress._observe.line_values import Value
from amp_regress._observe.source_lines import owner_of
from amp_regress._patches import arithmetic
from amp_regress._patches.project import Change, Project
from amp_regress._patches.source import Node, Source

_MISMATCH = re.compile(r"dtype|scalar type|type \(|\bHalf\b|BFloat16")


def changes_for_mismatch(project: Project, in_library: bool) -> Iterator[Change]:
    if not _MISMATCH.search(project.last.error):
        return
    owner = "library" if in_library else "user"
    line = next((line for line, _ in project.last.at_error if owner_of(line[0]) == owner), None)
    if line and (found := project.statement_at(line)) and project.can_edit(*found):
        source, statement = found
        yield from _cast_back_at(source, statement, project.first.values.get(line, {}))
        if operands := arithmetic.narrow_operands_in(source, statement):
            edits = arithmetic.widened(source, operands)
            yield Change(f"compute {source.place_of(statement)} in fp32", edits)
    if found := project.statement_at(project.base.last_place):
        yield from _cast_back_on_return(project, *found)


def _cast_back_at(source: Source, statement: Node, before: Mapping[str, Value]) -> Iterator[Change]:
    """For the operands that were 16-bit before the patch, or else for all that are fp32."""
    wide = arithmetic.operands_in(source, statement, ("float32",))
    names = {name for name, value in before.items() if value.is_narrow}
    operands = [x for x in wide if source.text_of(x).partition("[")[0] in names] or wide
    # Only a product insists on one dtype, so all that leads up to it keeps its digits.
    factors = dict.fromkeys(filter(None, (_factor_with(source, each) for each in operands)))
    operands = [x for x in factors if sum(y in factors for y in source.lineage(x)) == 1] or operands
    text = source.text_of(statement)
    narrow = [
        (name, value)
        for name, value in source.values_at(statement).items()
        if value.is_narrow and (name.isidentifier() or name in text)
    ]
    # A tensor of the same statement says best why the cast is there.
    narrow.sort(key=lambda x: (x[1].is_module, not re.search(rf"\b{re.escape(x[0])}(?!\w)", text)))
    if operands and narrow:
        name, value = narrow[0]
        forms = {"tensor": f"{name}.dtype", "dtype": name, "layer": f"{name}.weight.dtype"}
        method = f".to({forms.get(value.kind, f'torch.{value.dtype}')})"
        edits = [edit for each in operands for edit in source.append(each, method)]
        yield Change(f"cast back at {source.place_of(statement)}", edits)


def _factor_with(source: Source, operand: Node) -> Node | None:
    """The argument of the nearest product, or layer, that it is a part of."""
    for inner, outer in itertools.pairwise(source.lineage(operand)):
        if arithmetic.is_product(source, outer):
            return inner.value if isinstance(inner, cst.Arg | cst.Attribute) else inner
    return None


def _cast_back_on_return(project: Project, source: Source, statement: Node) -> Iterator[Change]:
    function = source.scope_of(statement)
    if not isinstance(function, cst.FunctionDef) or "input_dtype" in source.text_of(function):
        return
    names = arithmetic.narrow_parameters(Source(source.file, project.first.values), function)
    if not names or (first := arithmetic.first_statement(function)) is None:
        return
    edits, dtype = [], f"{names[0]}.dtype"
    if re.search(rf"\b{names[0]}\b[\w, ]* = ", source.text_of(function.body)):
        edits, dtype = [source.insert_before(first, f"input_dtype = {dtype}")], "input_dtype"
    for each in source.all(cst.Return, function):
        if each.value is not None and source.scope_of(each) is function:
            parts: list[Node] = [each.value]
            if isinstance(each.value, cst.Tuple):
                wide = arithmetic.operands_in(source, each, ("float32",))
                parts = [x.value for x in each.value.elements if x.value in wide]
            edits += [edit for part in parts for edit in source.append(part, f".to({dtype})")]
    yield Change(f"cast the result of {function.name.value} back", edits)
