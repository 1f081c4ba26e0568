"""Edits to how the user's script sets up a model: the way to mend one that a library defines."""

import json
import re
from collections.abc import Iterator, Sequence

import libcst as cst

from amp_regress._core.diagnosis import Wish
from amp_regress._observe.source_lines import owner_of
from amp_regress._patches.casts import casts_in
from amp_regress._patches.lines import line_to_edit
from amp_regress._patches.options import with_options
from amp_regress._patches.precision import WORDS
from amp_regress._patches.project import Change, Project
from amp_regress._patches.source import Edit, Node, Source, name_of, receiver_of, string_in

# Such as GPT-2's `reorder_and_upcast_attn`, and Mamba's `residual_in_fp32`.
_WIDENING_SWITCH = re.compile(r"\bconfig\.(\w*(?:upcast|fp32|float32)\w*)")
_BUILDERS = re.compile(r"from_pretrained|from_config|\w+Config")
_MOST_MODELS_TRIED_ALONE = 2


def keeping_in_fp32(project: Project, patterns: Sequence[str]) -> Iterator[Change]:
    """In a command, each pattern begins with the name of its model."""
    by_model: dict[str, list[str]] = {}
    for pattern in patterns:
        model, _, path = pattern.partition(".") if project.is_command else ("model", "", pattern)
        by_model.setdefault(model, []).append(path)

    def call(model: str, variable: str) -> str:
        names = [json.dumps(each, ensure_ascii=False) for each in by_model[model] if each]
        return f"amp_regress.keep_in_fp32({', '.join([variable, *names])})"

    names = [re.sub(r"^.*\*\.", "every ", each) for each in patterns]
    listed = ", ".join(dict.fromkeys(names))
    if len(names) > 3:
        listed = f"{len(names)} modules, from {names[0]} to {names[-1]},"
    if not project.is_command:
        yield Change(f"keep {listed} in fp32", setup=call("model", "model"))
        return
    for is_early in (False, True):
        places = [_beside_model(project, model, is_early) for model in by_model]
        edits = [
            place[0].insert_before(place[1], call(model, place[2]))
            for model, place in zip(by_model, places, strict=True)
            if place is not None
        ]
        if len(edits) == len(by_model):
            yield Change(f"keep {listed} in fp32", edits)


def with_library_setting(project: Project, wish: Wish) -> Iterator[Change]:
    """A switch in the model's configuration that has the library itself compute in fp32."""
    file = project.file(wish.file) if wish.file and project.is_command else None
    if file is None:
        return
    is_attention = re.search(r"att(entio)?n", wish.module.lower()) is not None
    for source in project.sources_with(_BUILDERS.pattern):
        builders = [x for x in source.all(cst.Call) if _BUILDERS.fullmatch(name_of(x))]
        builders = [
            x for x in builders if not re.search("Token|Process|Lora", source.text_of(x.func))
        ]
        for switch in dict.fromkeys(_WIDENING_SWITCH.findall(file.text)):
            for call in builders[:_MOST_MODELS_TRIED_ALONE]:
                edit = source.set_keyword(call, switch, "True")
                yield Change(f"set the library's own {switch}", [edit])
        eager = [x.value for x in source.all(cst.Arg) if string_in(x.value) == "eager"]
        edits = [source.replace(each, '"sdpa"') for each in eager if is_attention]
        yield Change("use the library's fused attention, whose scores are fp32", edits)


def with_fp32_weights(project: Project, adds_autocast: bool) -> Iterator[Change]:
    text = "keep the weights in fp32, and compute in 16 bits under autocast"
    precision = project.program.precision
    if precision not in ("fp16", "bf16"):
        return
    regions = _autocast_around_models(project, WORDS[precision][-1]) if adds_autocast else []
    if not project.is_command:
        if regions or not adds_autocast:
            yield Change(text, regions, setup="model.float()")
        return

    def new_value(name: str, value: str) -> str | None:
        if value.endswith("16-true"):  # Lightning's.
            return value.replace("true", "mixed")
        is_narrow = "dtype" in name.lower() and value in (*WORDS[precision], "auto")
        return ("fp32" if value == precision else "float32") if is_narrow else None

    yield from with_options(project, text, new_value)
    groups = _casts_of_models(project)
    alone = groups[:_MOST_MODELS_TRIED_ALONE] if len(groups) > 1 else []
    together = [[edit for each in groups for edit in each]] if groups else []
    trained = [] if adds_autocast else _widened_parameters(project)
    # Where there are several models, or adapters, most weights are frozen and may stay 16-bit.
    has_frozen = alone or project.sources_with(r"Lora|requires_grad")
    for edits in (trained, *alone, *together) if has_frozen else (*together, trained):
        if edits:
            wording = "keep the trained weights in fp32" if edits is trained else text
            yield Change(wording, [*regions, *edits])


def with_fp32_state(project: Project) -> Iterator[Change]:
    """Each of a step function's variables alone, and then all of them."""
    lines = project.program.widening_lines()
    for setup in (*lines[:_MOST_MODELS_TRIED_ALONE], "\n".join(lines)):
        yield Change("keep the state that is not trained in fp32", setup=setup)


def _beside_model(project: Project, model: str, is_early: bool) -> tuple[Source, Node, str] | None:
    """A statement ahead of which the model is ready, and what it is called there.

    That is the loop or the call that uses it, or `is_early` the one after its first assignment.
    """
    file, line, variable = project.program.models.get(model, ("", 0, ""))
    if not file or (found := project.statement_at((file, line))) is None:
        return None
    source, use = found
    scope, name = source.scope_of(use), variable.partition(".")[0]
    made = [
        source.statement_of(each)
        for each in source.all(cst.Assign, scope)
        if any(name in re.findall(r"\w+", source.text_of(x.target)) for x in each.targets)
        and source.scope_of(each) is scope
        and source.span_of(each)[1] < source.span_of(use)[0]
    ]
    if is_early:
        block = list(getattr(source.parent(made[0]), "body", ())) if made else []
        after = block[block.index(made[0]) + 1 :] if made else []
        return (source, after[0], variable) if after else None
    statement = source.statement_of(use)
    for outer in source.lineage(statement):
        if outer is scope or (made and outer in source.lineage(made[-1])):
            break
        if isinstance(outer, cst.For | cst.While | cst.With):
            statement = outer
    return source, statement, variable


def with_buffers_left_wide(project: Project, wish: Wish) -> Iterator[Change]:
    """A model's cast rounds its tables too, and no later cast brings their digits back."""
    if not project.is_command or wish.in_library or wish.phase == "update":
        return
    is_own = wish.file and wish.line and wish.called_from is None
    place = project.statement_at(line_to_edit(wish)) if is_own else None
    for source, statement, owner in _set_ups_of_models(project):
        is_at_fault = (source.file.path, source.lines_of(statement)[0]) in (
            (wish.file, wish.line),
            wish.called_from,
        )
        if not (is_at_fault or (place and _reads_buffer(*place))):
            continue
        for cast in casts_in(source, statement, with_factories=False):
            given = [source.text_of(each.value) for each in cast.call.args]
            dtype = given[-1] if given else f"torch.{name_of(cast.call)}"
            if receiver_of(cast.call) is not None and name_of(cast.call) != "from_pretrained":
                loop = f"for parameter in {owner}.parameters():"
                line = f"\tparameter.data = parameter.data.to({dtype})"
                edits = [
                    *(cast.dropped or cast.widened),
                    source.insert_after(statement, loop, line),
                ]
                yield Change(f"cast the parameters of {owner}, and not its buffers", edits)


def _reads_buffer(source: Source, statement: Node) -> bool:
    names = {string_in(each.args[0].value) for each in source.calls("register_buffer") if each.args}
    within = source.scope_of(statement)
    return any(name_of(each) in names for each in source.all(cst.Attribute, within))


def _set_ups_of_models(project: Project) -> Iterator[tuple[Source, Node, str]]:
    """The statements that build, load or cast a model, each with the model's variable."""
    names = {variable.partition(".")[0] for _, _, variable in project.program.models.values()}
    for values in project.first.values.values():
        names |= {name for name, value in values.items() if value.is_module and value.is_narrow}
    for source in project.sources_with(r"16|half|dtype"):
        owners: list[tuple[Node, Node]] = [(x, x.targets[0].target) for x in source.all(cst.Assign)]
        for each in source.all(cst.Expr):
            chain: Node = each.value
            while (inner := receiver_of(chain)) is not None:
                chain = inner
            owners.append((each, chain))
        for statement, owner in owners:
            is_loaded = source.calls("from_pretrained", "set_default_dtype", within=statement)
            if source.text_of(owner) in names or is_loaded:
                yield source, statement, source.text_of(owner)


def _casts_of_models(project: Project) -> list[list[Edit]]:
    """For each statement that makes a model's weights 16-bit."""
    groups = []
    for source, statement, _ in _set_ups_of_models(project):
        may_drop = isinstance(statement, cst.Assign)
        casts = casts_in(source, statement, with_factories=False)
        if edits := [edit for x in casts for edit in (may_drop and x.dropped) or x.widened]:
            groups.append(edits)
    for source in project.sources_with("16-true"):
        for each in source.all(cst.SimpleString):
            if (string_in(each) or "").endswith("16-true"):
                groups.append([source.replace(each, each.value.replace("true", "mixed"))])
    return groups


def _widened_parameters(project: Project) -> list[Edit]:
    edits = []
    for model in project.program.trained_models:
        if place := _beside_model(project, model, is_early=False):
            source, statement, variable = place
            loop = f"for parameter in {variable}.parameters():", "\tif parameter.requires_grad:"
            line = "\t\tparameter.data = parameter.data.float()"
            edits.append(source.insert_before(statement, *loop, line))
    return edits


def _autocast_around_models(project: Project, dtype: str) -> list[Edit]:
    lines = sorted(each for each in project.first.entries if owner_of(each[0]) == "user")
    edits = []
    for source, statement in filter(None, map(project.statement_at, lines)):
        if isinstance(statement, cst.SimpleStatementLine) and project.can_edit(source, statement):
            head = f'with torch.autocast("cuda", dtype={dtype}):'
            edits += source.enclose(statement, head)
    return edits
