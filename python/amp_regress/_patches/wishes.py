"""Takes each of the core's wishes to the edits that may fulfil it."""

from collections.abc import Iterator

from amp_regress._core import diagnosis
from amp_regress._patches import lines, loop_calls, models, precision
from amp_regress._patches.mismatches import changes_for_mismatch
from amp_regress._patches.patch import Patch
from amp_regress._patches.project import Change, Project


def patches_for(project: Project, wish: diagnosis.Wish) -> Iterator[Patch]:
    place = lines.line_to_edit(wish) or project.base.last_place
    for change in _changes_for(project, wish):
        patch = project.with_change(change, place)
        if patch is not None and patch != project.base:
            yield patch


def _changes_for(project: Project, wish: diagnosis.Wish) -> Iterator[Change]:
    match wish.remedy or wish.kind:
        case "fp32_lines" if wish.problem == "error":
            yield from changes_for_mismatch(project, wish.in_library)
        case "fp32_lines":
            if wish.problem != "lost_updates" and wish.op in ("aten::_to_copy", "aten::to"):
                yield from models.with_buffers_left_wide(project, wish)
            yield from lines.changes_at_line(project, wish)
            yield from models.with_buffers_left_wide(project, wish)
        case "fp32_modules":
            yield from models.keeping_in_fp32(project, wish.modules)
        case "fp32_state":
            yield from models.with_fp32_state(project)
        case "library_setting":
            yield from models.with_library_setting(project, wish)
        case "fp32_weights" | "fp32_weights_with_autocast" as name:
            yield from models.with_fp32_weights(project, name != "fp32_weights")
        case "bf16" | "fp16" | "fp32" as name:
            yield from precision.in_precision(project, name)
        case "fixed_scale" if project.program.loss_scale and wish.loss_scale:
            yield from precision.with_loss_scale(
                project, project.program.loss_scale, wish.loss_scale
            )
        case "keep_casts":
            yield from precision.with_casts_kept(project)
        case name if name in loop_calls.BY_NAME:
            yield from loop_calls.BY_NAME[name](project)
