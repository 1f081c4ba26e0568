"""Edits that add a loop's missing calls, or put those of its scaler in order."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import libcst as cst

from amp_regress._patches.project import Change, Project
from amp_regress._patches.source import Edit, Node, Source, keyword_of, name_of, receiver_of

_CLIPS = ("clip_grad_norm_", "clip_grad_value_")


class _Step(NamedTuple):
    """A call of `scaler.step(optimizer)`, or with no `scaler` of `optimizer.step()`."""

    source: Source
    call: cst.Call
    scaler: str
    optimizer: str

    @property
    def scope(self) -> Node:
        return self.source.scope_of(self.call)

    def calls_before(self, *names: str) -> list[cst.Call]:
        source, start = self.source, self.source.span_of(self.call)[0]
        found = source.calls(*names, within=self.scope)
        return [
            x for x in found if source.span_of(x)[0] < start and source.scope_of(x) is self.scope
        ]

    def ahead_of_changes(self, *lines: str) -> Edit:
        """Once the gradients are complete, and before anything else reads them."""
        source, statement = self.source, self.source.statement_of(self.call)
        block = source.parent(statement)
        for backward in reversed(self.calls_before("backward")):
            if source.parent(source.statement_of(backward)) is block:
                return source.insert_after(backward, *lines)
            if inside := [x for x in source.lineage(backward) if source.parent(x) is block]:
                return source.insert_after(inside[0], *lines)
        return source.insert_before(getattr(block, "body", [statement])[0], *lines)


def _steps_in(project: Project, are_scaled: bool) -> Iterator[_Step]:
    for source in project.sources_with(r"\.step\("):
        for call in (x for x in source.calls("step") if project.can_edit(source, x)):
            owner = source.text_of(receiver_of(call) or call.func)
            is_scaler = "scal" in owner.lower() or re.search(
                rf"\b{re.escape(owner)} = [\w.]*GradScaler\(", source.file.text
            )
            if are_scaled and is_scaler and call.args:
                yield _Step(source, call, owner, source.text_of(call.args[0].value))
            elif not are_scaled and not call.args and "opt" in owner.lower():
                yield _Step(source, call, "", owner)


def unscale_first(project: Project) -> Iterator[Change]:
    edits = []
    for step in _steps_in(project, are_scaled=True):
        late = step.calls_before("unscale_")
        late = [
            x for x in late if x.args and step.source.text_of(x.args[0].value) == step.optimizer
        ]
        edits += [step.source.remove(each) for each in late]
        edits.append(step.ahead_of_changes(f"{step.scaler}.unscale_({step.optimizer})"))
    yield Change("unscale the gradients before clipping or otherwise changing them", edits)
    for source in project.sources_with(r"accelerator\.backward\("):
        clips = [each for each in source.calls(*_CLIPS) if project.can_edit(source, each)]
        edits = [source.replace(each.func, f"accelerator.{name_of(each)}") for each in clips]
        yield Change("clip through the accelerator, which unscales first", edits)


def unscale_once(project: Project) -> Iterator[Change]:
    for step in _steps_in(project, are_scaled=True):
        source, block = step.source, step.source.parent(step.source.statement_of(step.call))
        unscales = step.calls_before("unscale_")
        others = [x.args[0].value for x in unscales if x.args]
        edits = [source.replace(x, step.optimizer) for x in others]
        yield Change("unscale the optimiser that the scaler steps", edits)
        early = step.calls_before("unscale_", *_CLIPS)
        early = [x for x in early if source.parent(source.statement_of(x)) is not block]
        lines = [source.text_of(source.statement_of(each)) for each in early]
        if early:
            edits = [*map(source.remove, early), step.ahead_of_changes(*lines)]
            yield Change("unscale and clip once, after the last micro-batch", edits)
        for each in reversed(unscales):
            yield Change(f"drop the unscaling at {source.place_of(each)}", [source.remove(each)])


def hold_schedule(project: Project) -> Iterator[Change]:
    for step in _steps_in(project, are_scaled=True):
        source, scale = step.source, f"{step.scaler}.get_scale()"
        edits = [source.insert_before(step.call, f"scale_before = {scale}")]
        for call in source.calls("step", within=step.scope):
            statement = source.statement_of(call)
            is_alone = source.text_of(statement) == source.text_of(call)
            if is_alone and "sched" in source.text_of(call.func).lower():
                edits += source.enclose(call, f"if {scale} >= scale_before:")
        if edits[1:]:
            yield Change("hold the learning-rate schedule on a step that the scaler skips", edits)


def complete_scaler_calls(project: Project) -> Iterator[Change]:
    scaled = list(_steps_in(project, are_scaled=True))
    for step in scaled[-1:]:
        edit = step.source.insert_after(step.call, f"{step.scaler}.update()")
        yield Change("update the scaler after its step", [edit])
    for step in _steps_in(project, are_scaled=False):
        for scale in step.calls_before("scale")[:1]:
            scaler = step.source.text_of(receiver_of(scale) or scale.func)
            edit = step.source.replace(step.call, f"{scaler}.step({step.optimizer})")
            yield Change("let the scaler step the optimiser", [edit])


def clear_gradients(project: Project) -> Iterator[Change]:
    steps = _steps_in(project, are_scaled=True)
    edits = [x.source.insert_after(x.call, f"{x.optimizer}.zero_grad()") for x in steps]
    yield Change("clear the gradients after every step", edits)


def scale_once(project: Project) -> Iterator[Change]:
    for source in project.sources_with(r"\.scale\("):
        for call in source.calls("scale"):
            if len(call.args) == 1 and project.can_edit(source, call):
                loss = call.args[0].value
                is_atom = isinstance(loss, cst.Name | cst.Call) or source.text_of(loss)[0] == "("
                text = source.text_of(loss) if is_atom else f"({source.text_of(loss)})"
                change = f"scale the loss once, and not again at {source.place_of(call)}"
                yield Change(change, [source.replace(call, text)])


def add_scaler(project: Project) -> Iterator[Change]:
    """A step function would make a new scaler in each call, so this is only for a command."""
    text = "use a dynamic loss scaler"
    for source in project.sources_with("GradScaler") if project.is_command else ():
        switches = (keyword_of(each, "enabled") for each in source.calls("GradScaler"))
        yield Change(text, [source.replace(each, "True") for each in switches if each])
    steps = list(_steps_in(project, are_scaled=False)) if project.is_command else []
    if not steps or re.search(r"\bscaler\b", steps[0].source.file.text):
        return
    source = steps[0].source
    steps = [each for each in steps if each.source is source]
    top = list(source.lineage(steps[0].call))[-2]
    top = next(iter(getattr(top, "decorators", ())), top)
    edits = [source.insert_before(top, 'scaler = torch.amp.GradScaler("cuda")')]
    for loss in filter(None, map(receiver_of, source.calls("backward"))):
        edits.append(source.replace(loss, f"scaler.scale({source.text_of(loss)})"))
    for step in steps:
        if step.calls_before(*_CLIPS) or ".grad" in source.text_of(step.scope):
            edits.append(step.ahead_of_changes(f"scaler.unscale_({step.optimizer})"))
        edits.append(source.replace(step.call, f"scaler.step({step.optimizer})"))
    yield Change(text, [*edits, source.insert_after(steps[-1].call, "scaler.update()")])


def no_autocast_cache(project: Project) -> Iterator[Change]:
    edits = [
        source.set_keyword(call, "cache_enabled", "False")
        for source in project.sources_with("autocast")
        for call in source.calls("autocast")
        if project.can_edit(source, call) and name_of(keyword_of(call, "enabled")) != "False"
    ]
    yield Change("switch off autocast's cache of cast weights", edits)


BY_NAME: dict[str, Callable[[Project], Iterator[Change]]] = {
    "dynamic_scaler": add_scaler,
    "gradients_not_cleared": clear_gradients,
    "hold_schedule": hold_schedule,
    "no_autocast_cache": no_autocast_cache,
    "scaler_misused": complete_scaler_calls,
    "single_scaler": scale_once,
    "unscale_first": unscale_first,
    "unscale_once": unscale_once,
}
"""The name is that of a remedy, or of a kind of fix."""
