"""Edits that have one statement, or its function, compute in fp32."""

import re
from collections.abc import Iterator

import libcst as cst

from amp_regress._patches.flow import is_assigned, is_written, references_in
from amp_regress._patches.project import Change, Project
from amp_regress._patches.source import Edit, Node, Source, name_of, receiver_of

AUTOCAST_OFF = 'torch.autocast("cuda", enabled=False)'

# Autocast takes these back to 16 bits, whatever they are given.
_PRODUCTS = re.compile(
    r"matmul|b?mm|mv|einsum|linear|(add|badd)b?mm|(multi_|tensor)dot|conv(_transpose)?\dd"
    r"|scaled_dot_product_attention"
)
# What follows a tensor without computing on it, or casts it already.
_NO_ARITHMETIC = {"dim", "numel", "size", "stride", "item", "tolist", "backward", "is_contiguous"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
_SAME_VALUES = {"T", "mT", "data"}


def has_product(source: Source, node: Node) -> bool:
    calls = source.all(cst.Call, node)
    return bool(source.all(cst.MatrixMultiply, node)) or any(is_product(source, x) for x in calls)


def operands_in(source: Source, node: Node, dtypes: tuple[str, ...]) -> list[Node]:
    """The tensors of these dtypes that it computes on, and does not write to."""
    found: list[Node] = []
    for each in references_in(source, node):
        value = source.value_of(each)
        if value is None or value.kind != "tensor" or value.dtype not in dtypes:
            continue
        while isinstance(outer := source.parent(each), cst.Subscript) and outer.value is each:
            each = outer
        if _is_computed_on(source, each) and not is_written(source, each):
            found.append(each)
    return found


def narrow_operands_in(source: Source, node: Node) -> list[Node]:
    return operands_in(source, node, ("float16", "bfloat16"))


def widened(source: Source, operands: list[Node]) -> list[Edit]:
    return [edit for each in operands for edit in source.append(each, ".float()")]


def with_wide_operands(project: Project, source: Source, statement: Node) -> Iterator[Change]:
    """`.float()` on each operand. A variable that later lines read too is widened for them all."""
    has_autocast = project.program.setup.autocast_dtype is not None
    results: list[Node] = [
        each
        for each in source.all(cst.BaseExpression, statement)  # type: ignore[type-abstract]
        if is_product(source, each) and (has_autocast or _calls_module(source, each))
    ]
    operands = [
        each
        for each in (*narrow_operands_in(source, statement), *results)
        if not any(x in results for x in source.lineage(each) if x is not each)
        and (each not in results or _feeds_arithmetic(source, each))
    ]
    text = f"compute {source.place_of(statement)} in fp32"
    names = [x.value for x in operands if isinstance(x, cst.Name)]
    shared = [name for name in dict.fromkeys(names) if _is_worth_rebinding(source, statement, name)]
    if shared:
        others = [each for each in operands if source.text_of(each) not in shared]
        line = source.insert_before(statement, _rebinding(shared))
        yield Change(text, [line, *widened(source, others)])
    if operands:
        yield Change(text, widened(source, operands))


def without_autocast(project: Project, source: Source, statement: Node) -> Iterator[Change]:
    """For a statement with products, whose layers have their weights in fp32."""
    if project.program.setup.autocast_dtype is None or not has_product(source, statement):
        return
    modules = [source.value_of(each.func) for each in source.all(cst.Call, statement)]
    is_whole_model = project.first.entries == {(source.file.path, source.lines_of(statement)[0])}
    if any(x and (x.is_narrow or (x.kind == "model" and is_whole_model)) for x in modules):
        return
    if isinstance(statement, cst.SimpleStatementLine):
        siblings = list(getattr(source.parent(statement), "body", ()))
        previous = siblings[: siblings.index(statement)][-1:]
        head = f"with {AUTOCAST_OFF}:"
        goes_on = previous and source.text_of(previous[0]).startswith(head)
        edits = source.indent(statement) if goes_on else source.enclose(statement, head)
        edits += widened(source, narrow_operands_in(source, statement))
        yield Change(f"compute {source.place_of(statement)} in fp32, with autocast off", edits)


def with_wide_function(project: Project, source: Source, statement: Node) -> Iterator[Change]:
    """Its 16-bit arguments become fp32, and autocast is off inside it."""
    function = source.scope_of(statement)
    if not isinstance(function, cst.FunctionDef) or (first := first_statement(function)) is None:
        return
    calls = source.all(cst.Call, function.body)
    modules = [value for each in calls if (value := source.value_of(each.func))]
    is_step = any(name_of(each) in ("backward", "autocast") for each in calls)
    if is_step or any(each.is_narrow for each in modules) or source.all(cst.Yield, function):
        return
    edits = []
    has_autocast = project.program.setup.autocast_dtype is not None
    is_off = any(name_of(each.decorator) == "autocast" for each in function.decorators)
    if has_autocast and has_product(source, function.body) and not is_off:
        edits.append(source.insert_before(function, f"@{AUTOCAST_OFF}"))
    shared = []
    for name in narrow_parameters(source, function):
        uses = [x for x in source.all(cst.Name, function.body) if _is_variable(source, x, name)]
        if len(uses) == 1 and uses[0] in narrow_operands_in(source, function.body):
            edits += source.append(uses[0], ".float()")
        elif not any(is_written(source, each) for each in uses):
            shared.append(name)
    if shared:
        edits.append(source.insert_before(first, _rebinding(shared)))
    owner = source.parent(source.parent(function))
    kind = f"{owner.name.value}." if isinstance(owner, cst.ClassDef) else ""
    if edits:
        yield Change(f"compute {kind}{function.name.value} in fp32", edits)


def with_mask_that_fits(source: Source, statement: Node) -> Iterator[Change]:
    """`-1e9` becomes the least value of the tensor's own dtype."""
    narrow = (x for x in references_in(source, statement) if _is_narrow_tensor(source, x))
    tensor = next(narrow, None)
    dtype = "torch.float16" if tensor is None else f"{source.text_of(tensor)}.dtype"
    edits = [
        source.replace(each, f"torch.finfo({dtype}).min")
        for each in source.all(cst.UnaryOperation, statement)
        if isinstance(each.operator, cst.Minus)
        and isinstance(each.expression, cst.Float | cst.Integer)
        and each.expression.evaluated_value > 65504
    ]
    if edits:
        yield Change(f"take the mask's value at {source.place_of(statement)} from its dtype", edits)


def first_statement(function: cst.FunctionDef) -> Node | None:
    """After any docstring."""
    body = function.body.body if isinstance(function.body, cst.IndentedBlock) else ()
    return next(iter(body[function.get_docstring() is not None :]), None)


def narrow_parameters(source: Source, function: cst.FunctionDef) -> list[str]:
    """As they were on the first line of it that was seen."""
    seen = [line for line in source.lines_of(function) if line in source.values]
    values = source.values[seen[0]] if seen else {}
    names = (each.name.value for each in source.all(cst.Param, function.params))
    return [x for x in names if x in values and values[x].kind == "tensor" and values[x].is_narrow]


def _rebinding(names: list[str]) -> str:
    return f"{', '.join(names)} = {', '.join(f'{name}.float()' for name in names)}"


def _is_narrow_tensor(source: Source, node: Node) -> bool:
    return (value := source.value_of(node)) is not None and value[0] == "tensor" and value.is_narrow


def _calls_module(source: Source, node: Node) -> bool:
    value = source.value_of(node.func) if isinstance(node, cst.Call) else None
    return value is not None and value.is_module


def is_product(source: Source, node: Node) -> bool:
    if isinstance(node, cst.BinaryOperation):
        return isinstance(node.operator, cst.MatrixMultiply)
    is_call = isinstance(node, cst.Call)
    return is_call and (_calls_module(source, node) or bool(_PRODUCTS.fullmatch(name_of(node))))


def _is_computed_on(source: Source, node: Node) -> bool:
    outer = source.parent(node)
    if isinstance(outer, cst.Attribute):
        if receiver_of(source.parent(outer)) is not node:
            return name_of(outer) in _SAME_VALUES
        return name_of(outer) not in _NO_ARITHMETIC | _CASTS
    if isinstance(outer, cst.Arg):
        return name_of(source.parent(outer)) not in (*_CASTS, "len", "isinstance")
    is_tested = isinstance(outer, cst.Comparison) and "None" in source.text_of(outer)
    return not (is_tested or is_assigned(source, node) or isinstance(outer, cst.Del))


def _feeds_arithmetic(source: Source, node: Node) -> bool:
    users = cst.BinaryOperation | cst.UnaryOperation | cst.Attribute | cst.Arg
    return isinstance(source.parent(node), users) and _is_computed_on(source, node)


def _is_variable(source: Source, node: cst.Name, name: str) -> bool:
    parent = source.parent(node)
    labels = getattr(parent, "attr", None), getattr(parent, "keyword", None)
    return node.value == name and node not in labels


def _is_worth_rebinding(source: Source, statement: Node, name: str) -> bool:
    """Only a function's own variable, which is read again and never written to."""
    scope = source.scope_of(statement)
    if not (isinstance(scope, cst.FunctionDef) and isinstance(statement, cst.SimpleStatementLine)):
        return False
    uses = [each for each in source.all(cst.Name, scope) if _is_variable(source, each, name)]
    start = source.span_of(statement)[0]
    is_bound = any(is_assigned(source, x) and source.span_of(x)[0] < start for x in uses)
    later = [x for x in uses if source.span_of(x)[0] >= start and not is_assigned(source, x)]
    return is_bound and len(later) > 1 and not any(is_written(source, each) for each in uses)
