"""Edits that change the precision of a whole run, or one of its switches."""

import re
from collections.abc import Iterator

import libcst as cst

from amp_regress._patches.casts import may_be_narrow
from amp_regress._patches.options import NewValue, number_in, with_options
from amp_regress._patches.project import Change, Project
from amp_regress._patches.source import (
    Edit,
    Node,
    Source,
    keyword_of,
    name_of,
    receiver_of,
    string_in,
)

# A change in more places than this is nothing to review.
_MOST_PLACES = 6

WORDS = {
    "fp16": ("fp16", "float16", "half", "16-mixed", "16-true", "FP16", "torch.float16"),
    "bf16": ("bf16", "bfloat16", "bfloat16", "bf16-mixed", "bf16-true", "BF16", "torch.bfloat16"),
    "fp32": ("fp32", "float32", "float32", "32-true", "32-true", "FP32", "torch.float32"),
}
_PARTS = (cst.BaseExpression, cst.Arg, cst.BaseSmallStatement)
_METHODS = {"fp16": "half", "bf16": "bfloat16", "fp32": "float"}


def in_precision(project: Project, new: str) -> Iterator[Change]:
    program, old = project.program, project.program.precision
    if old == "tf32" and new == "fp32":
        yield from without_tf32(project)
    if old not in ("fp16", "bf16") or not program.is_as_written:
        return
    words = dict(zip(WORDS[old], WORDS[new], strict=True))
    trains = program.setup.called_backward
    text = f"use {new}" if new != "fp32" else f"{'train' if trains else 'run'} in fp32"

    def new_value(name: str, value: str) -> str | None:
        if name.endswith("precision") and value == "16":
            value = "16-mixed"
        is_accelerates = new == "fp32" and name.replace("-", "_").endswith("mixed_precision")
        return "no" if is_accelerates and value == old else words.get(value)

    def new_flag(name: str) -> str | None:
        return None if name not in words else "" if new == "fp32" else words[name]

    yield from with_options(project, text, new_value, new_flag)
    settings: list[Edit] = []
    casts: list[Edit] = []
    regions: list[Edit] = []
    for source in project.sources_with(r"16|half|autocast"):
        for node in _choices_in(project, source):
            settings += _setting_in(source, node, old, new, new_value)
            casts += _cast_in(source, node, old, new)
            regions += _region_in(source, node, old, new)
    setup = ""
    if program.has_narrow_weights and not project.is_command:
        setup = f"model.to({WORDS[new][-1]})"
    scalers_off = []
    if program.has_narrow_weights and new == "bf16":  # It cannot unscale bf16 gradients.
        for source in project.sources_with("GradScaler"):
            made = (x for x in source.calls("GradScaler") if project.can_edit(source, x))
            scalers_off += [source.set_keyword(each, "enabled", "False") for each in made]
    # A framework brings its own scaler for fp16, and a plain loop would be left without one.
    has_scaler = new != "fp16" or not trains or bool(program.setup.scalers)
    inside = {(x.path, n) for x in regions for n in range(x.start, x.end)}
    plain = regions + [each for each in casts if (each.path, each.start) not in inside]
    for edits in (
        (settings, *[casts] * (new != "fp32"), plain, settings + plain)
        if has_scaler
        else (settings,)
    ):
        if 0 < len(edits) <= _MOST_PLACES:
            yield Change(text, [*edits, *scalers_off], setup=setup)


def with_loss_scale(project: Project, old: float, new: float) -> Iterator[Change]:
    text, number = f"use a fixed loss scale of {new:.17g}", f"{new:.17g}"

    def new_value(name: str, value: str) -> str | None:
        try:
            return number if float(value) == old else None
        except ValueError:
            return None

    yield from with_options(project, text, new_value)
    for source in project.sources_with(r"(?i)backward|scale"):
        nodes = (x for x in _choices_in(project, source) if number_in(x) == old)
        # A loop that divides its scale out again names it twice.
        if len(edits := [source.replace(each, number) for each in nodes]) <= _MOST_PLACES:
            yield Change(text, edits)


def with_casts_kept(project: Project) -> Iterator[Change]:
    line = "torch._inductor.config.emulate_precision_casts = True"
    yield from _after_imports(project, "have torch.compile keep eager mode's roundings", line)


def without_tf32(project: Project) -> Iterator[Change]:
    text = "turn TF32 off"
    yield from with_options(
        project, text, lambda *_: None, lambda name: "" if name.endswith("tf32") else None
    )
    edits = []
    for source in project.sources_with("tf32|matmul_precision"):
        for node in _choices_in(project, source):
            match node:
                case cst.Assign(targets=[*_, last]) if name_of(last.target) == "allow_tf32":
                    edits.append(source.replace(node.value, "False"))
                case cst.Assign(targets=[*_, last]) if name_of(last.target) == "fp32_precision":
                    edits.append(source.replace(node.value, '"ieee"'))
                case cst.Arg(keyword=cst.Name(value="tf32")):
                    edits.append(source.replace(node.value, "False"))
                case cst.Call(args=[level]) if name_of(node) == "set_float32_matmul_precision":
                    edits.append(source.replace(level.value, '"highest"'))
    yield Change(text, edits)
    # Convolutions have it by default, and a library may switch it on as it is imported.
    lines = [f"torch.backends.{each}.allow_tf32 = False" for each in ("cuda.matmul", "cudnn")]
    for change in _after_imports(project, text, *lines):
        yield Change(text, [*edits, *change.edits])


def _after_imports(project: Project, text: str, *lines: str) -> Iterator[Change]:
    """In the user's outermost file that computes."""
    callers = project.first.callers
    outermost = {
        line[0] for line in (*callers.values(), *project.first.values) if line not in callers
    }
    sources = project.sources_with(r"\bimport\b") if project.is_command else []
    for source in sorted(sources, key=lambda each: each.file.path not in outermost)[:1]:
        imports = [x for x in source.module.body if re.match(r"(import|from)\s", source.text_of(x))]
        first_op = min(source.values, default=len(source.file.origins) + 1)
        if imports := [each for each in imports if source.lines_of(each)[0] < first_op]:
            yield Change(text, [source.insert_after(imports[-1], *lines)])


def _choices_in(project: Project, source: Source) -> Iterator[Node]:
    """Without comparisons and tables of all dtypes, which choose none."""
    skipped: set[Node] = set()
    for node in source.all(Node):  # type: ignore[type-abstract]
        if node in skipped:
            continue
        is_table = isinstance(node, cst.Dict | cst.List | cst.Tuple | cst.Set) and all(
            re.search(each, source.text_of(node)) for each in (r"\bf(p|loat)16", r"\bbf(loat)?16")
        )
        if is_table or isinstance(node, cst.Comparison):
            skipped.update(source.all(Node, node))  # type: ignore[type-abstract]
        elif isinstance(node, _PARTS) and project.can_edit(source, node):
            yield node


def _setting_in(
    source: Source, node: Node, old: str, new: str, new_value: NewValue
) -> Iterator[Edit]:
    match node:
        case cst.Arg(keyword=cst.Name() as name, value=cst.Name(value="True")) if name.value == old:
            yield (
                source.replace(node.value, "False") if new == "fp32" else source.replace(name, new)
            )
        case (
            cst.Arg(keyword=cst.Name() as target, value=value)
            | cst.Assign(targets=[cst.AssignTarget(target=target)], value=value)
            | cst.AnnAssign(target=target, value=cst.BaseExpression() as value)
        ):
            for each in (value.body, value.orelse) if isinstance(value, cst.IfExp) else (value,):
                text = each.value if isinstance(each, cst.Integer) else string_in(each)
                if text is not None and (other := new_value(name_of(target), text)):
                    yield source.replace(each, f'"{other}"')


def _cast_in(source: Source, node: Node, old: str, new: str) -> Iterator[Edit]:
    match node:
        case cst.Attribute(value=cst.Name(value="torch")) if name_of(node) in WORDS[old]:
            # Autocast takes no fp32: it is switched off instead.
            if new != "fp32" or name_of(source.parent(source.parent(node))) != "autocast":
                yield source.replace(node, WORDS[new][-1])
        case cst.Call(args=[]) if name_of(node) == _METHODS[old] and receiver_of(node):
            yield source.replace_method(node, f".{_METHODS[new]}()")


def _region_in(source: Source, node: Node, old: str, new: str) -> Iterator[Edit]:
    if not isinstance(node, cst.Call) or name_of(node) != "autocast":
        return
    if name_of(keyword_of(node, "enabled")) == "False" or "accelerator" in source.text_of(
        node.func
    ):
        return
    positional = [each.value for each in node.args if each.keyword is None]
    dtype = keyword_of(node, "dtype") or next(iter(positional[1:2]), None)
    if new == "fp32":
        yield source.set_keyword(node, "enabled", "False")
    elif dtype is not None and may_be_narrow(source, dtype):
        yield source.replace(dtype, WORDS[new][-1])
    elif dtype is None and old == "fp16":
        yield source.set_keyword(node, "dtype", WORDS[new][-1])
