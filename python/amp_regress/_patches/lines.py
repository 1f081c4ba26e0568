"""What a maintainer would try at the line of a fault or finding, likeliest first."""

import itertools
import re
from collections.abc import Iterator, Sequence

from amp_regress._core.diagnosis import Wish
from amp_regress._observe.line_values import Line
from amp_regress._observe.source_lines import owner_of
from amp_regress._patches import arithmetic
from amp_regress._patches.casts import Cast, casts_in
from amp_regress._patches.flow import origins_of
from amp_regress._patches.precision import without_tf32
from amp_regress._patches.project import Change, Project
from amp_regress._patches.source import Node, Source

# With these, what rounds is the tensor that is written to.
_OF_STATE = ("lost_updates", "update_lost", "long_sums")
_MOST_SINGLE_CASTS = 3
_MOST_CASTS_TOGETHER = 6


def line_to_edit(wish: Wish) -> Line | None:
    """For a library's op, that is the user's own line which led to it."""
    if wish.file is None or wish.line is None:
        return None
    is_theirs = owner_of(wish.file) == "library"
    return (wish.file, wish.line) if is_theirs == wish.in_library else wish.called_from


def changes_at_line(project: Project, wish: Wish) -> Iterator[Change]:
    if (found := project.statement_at(line_to_edit(wish))) is None:
        return
    source, statement = found
    can_edit = project.can_edit(source, statement)
    if wish.cause == "mask_overflow" and can_edit:
        yield from arithmetic.with_mask_that_fits(source, statement)
    of_state = wish.problem in _OF_STATE or wish.op == "aten::copy_"
    near, far = _casts_behind(project, wish, source, statement, of_state)
    if near and near[0].dropped and wish.op in ("aten::_to_copy", "aten::to"):
        yield Change(f"drop the cast at {_places_of(near[:1])}", near[0].dropped)
    yield from _widened(near)
    if of_state:
        yield from _widened(far, near)
    is_product = any(part in wish.op for part in ("mm", "conv", "attention", "_to_copy"))
    if can_edit:
        off = list(arithmetic.without_autocast(project, source, statement))
        yield from off if is_product else ()
        yield from arithmetic.with_wide_operands(project, source, statement)
        yield from () if is_product else off
        yield from arithmetic.with_wide_function(project, source, statement)
    if not of_state:
        yield from _widened(far, near)
    # A run in 16 bits may have TF32 on too, for the products that it leaves in fp32.
    if is_product and project.program.setup.allows_tf32 and project.program.precision != "tf32":
        yield from without_tf32(project)


def _casts_behind(
    project: Project, wish: Wish, source: Source, statement: Node, of_state: bool
) -> tuple[list[Cast], list[Cast]]:
    """Those in the statement or that give it an operand, and those further back."""
    near: list[Cast] = []
    far: list[Cast] = []
    made_at = wish.made_at if wish.made_at and wish.made_at[0] == source.file.path else None
    if made := project.statement_at(made_at):
        near += casts_in(*made, with_factories=True)
    for origin in origins_of(project, source, statement, of_state):
        for cast in casts_in(origin.source, origin.node, of_state or origin.is_narrow):
            is_near = origin.depth == 0 or (origin.depth == 1 and cast.call is origin.node)
            if all(cast.call is not each.call for each in near + far):
                (near if is_near else far).append(cast)

    def is_local(cast: Cast) -> bool:
        return project.can_edit(cast.source, cast.call) and (of_state or not _casts_model(cast))

    return list(filter(is_local, near)), list(filter(is_local, far))


def _casts_model(cast: Cast) -> bool:
    """Widening that would be a run in fp32, which has its own turn."""
    name = re.match(
        r"[\w.]*?(?= =|\.\w+\()", cast.source.text_of(cast.source.statement_of(cast.call))
    )
    seen = (each.get(name[0]) for each in cast.source.values.values()) if name else ()
    return any(each is not None and each.kind == "model" for each in seen)


def _widened(casts: Sequence[Cast], besides: Sequence[Cast] = ()) -> Iterator[Change]:
    """Each alone, then those in the nearest one's function, and then all together."""
    groups = [[each] for each in casts[:_MOST_SINGLE_CASTS]]
    if casts:
        together = [*besides, *casts][:_MOST_CASTS_TOGETHER]
        scopes = [each.source.scope_of(each.call) for each in together]
        groups += [list(itertools.compress(together, (x is scopes[0] for x in scopes))), together]
    for group in groups:
        edits = [edit for each in group for edit in each.widened]
        values = "value" if len(group) == 1 else "values"
        yield Change(f"keep the {values} at {_places_of(group)} in fp32", edits)


def _places_of(casts: Sequence[Cast]) -> str:
    ordered = sorted(casts, key=lambda x: (x.source.file.path, x.source.span_of(x.call)))
    *earlier, last = dict.fromkeys(each.source.place_of(each.call) for each in ordered)
    return f"{', '.join(earlier)} and {last}" if earlier else last
