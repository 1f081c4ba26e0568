"""Where a user's loop goes wrong, why, and which changes cure it."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch.nn import Module

from amp_regress._checks.known_so_far import KnownSoFar
from amp_regress._checks.patch_files import remove_earlier_patches, write_patches
from amp_regress._checks.progress import Progress
from amp_regress._checks.reproduction import spike_reproduction
from amp_regress._checks.user_loop import FilePath, loop_of
from amp_regress._core import Gpu, checks, diagnosis
from amp_regress._core.diagnosis import Fault, Finding, Fix, Headroom, RaisedError
from amp_regress._names import plain_name
from amp_regress._observe.allow import Allow, allow_rules
from amp_regress._observe.line_values import LineValues
from amp_regress._observe.source_lines import raised_error
from amp_regress._patches.program import Program
from amp_regress._patches.proposer import Proposer
from amp_regress._patches.step_state import lines_that_widen
from amp_regress._rerun.core_loop import can_take, core_loop
from amp_regress._rerun.loop import Loop, Step
from amp_regress._rerun.run import Run
from amp_regress._rerun.settings import Settings
from amp_regress._rerun.spelling import respell

MaxDivergence = float | Literal["auto"] | None


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Printing it gives what happened, where, why, and what to do.

    Examples:
        >>> answer = amp_regress.explain(model, step, too_large, search=False)
        >>> answer.ok, answer.outcome, answer.cause
        (False, 'nonfinite_loss', 'result_too_large')
    """

    outcome: str
    """One of "healthy", "diverged", "stalled", "nonfinite_grads", "nonfinite_loss" or "error"."""
    first_fault: Fault | None
    """The op at which the run went wrong, or None."""
    cause: str
    """A name that `amp_regress help` explains, such as "mask_overflow", or else "none"."""
    reason: str
    """The cause in a sentence or two, with its evidence."""
    fixes: list[Fix]
    """The changes that made the run healthy, cheapest first."""
    headroom: Headroom
    """How close the run came to overflow."""
    emulated: bool
    """Whether the GPU was emulated."""
    unemulated_ops: list[str]
    """The matrix ops that ran with the CPU's arithmetic."""
    reproduced: bool | None
    """Whether a recording's failure came again within the recorded steps.

    A spike counts if it rises at least halfway from the median to the bound. This is None without
    a recording, and for one from `Recorder.save` or your own trigger.
    """
    notes: list[str]
    """What the answer does not cover, and how a replay differed from its recording."""
    _core: diagnosis.Explanation = field(compare=False)

    @property
    def error(self) -> RaisedError | None:
        """What the step function raised, or None."""
        return self._core.error

    @property
    def findings(self) -> list[Finding]:
        """Finite damage at single ops, worst first, without what `allow` has set aside."""
        return self._core.findings

    @property
    def upstream(self) -> Fix | None:
        """For a fault in a library: a verified patch to it, to send to its maintainers."""
        return self._core.upstream

    @property
    def gradient_error(self) -> float | None:
        """How far the gradients are from those of the fp32 shadow, relative to their L2 norm."""
        return self._core.measured.gradient_error

    @property
    def output_error(self) -> float | None:
        """The same for the model's outputs, in a run that does not train."""
        return self._core.measured.output_error

    @property
    def ok(self) -> bool:
        """Healthy, with no finding, no fault that a later op hid, and no recorded spike again."""
        return self._core.ok

    def __repr__(self) -> str:
        return str(self._core).rstrip("\n")

    def _repr_html_(self) -> str:
        return self._core.summary_html()

    def details(self) -> str:
        """More than `print` gives: the op's tensors, every finding, and the fixes that failed."""
        return self._core.details().rstrip("\n")

    def to_html(self) -> str:
        """The text of report.html. A notebook displays the first part of it, without the plots."""
        return self._core.page_html([])

    def to_json(self) -> str:
        """The text of explain.json, whose members are named like these attributes.

        It has the exit `status` and the `headline`, and for a command what was `not_checked`. If
        its training was not seen, `unseen` says why, and `outcome` is null.

        It also has the run's `id`, `gpu`, `steps`, `seconds` and `seconds_to_locate`; the fixes
        that were `tried_in_vain`; what was `allowed`, and the `allowed_findings`; and under
        `losses` the `final` loss, the fp32 `control`'s, the `allowed_gap` and the number of
        `sound_runs` behind it. A fault also has its autograd `node`, `inputs`, `result`,
        `loss_scale`, `share`, `swallowed_by` and `showed_at`. `measured` has `gradient_error`,
        `output_error`, and the gradient error of each of the `modules`. What does not apply is
        null.
        """
        return self._core.json()


def explain(
    model: Module | Any,
    step: Step | None = None,
    batches: Iterable[Any] | Any = None,
    *,
    recording: FilePath | None = None,
    steps: int | None = None,
    gpu: str | Gpu | None = None,
    loss_scale: float = 1.0,
    max_divergence: MaxDivergence = "auto",
    allow: Allow = None,
    search: bool = True,
    progress: bool | Callable[[str], object] | None = None,
    out: FilePath | None = None,
) -> Explanation:
    """Trains `model` with `step`, finds the first fault and its cause, and verifies fixes.

    `step` is the function that you train with, including autocast, the scaler and clipping.

    - It takes a batch. Several parameters get the parts of the batch, those of a mapping by name.
    - It returns the unscaled loss: a tensor, a number, a mapping with "loss", or a tuple that
      starts with it. If it returns nothing, or logits, the value that `backward` got is used.
    - It may be one micro-batch that steps the optimiser on every n-th call, for n up to 256.
    - It must repeat from the same state, so it cannot take its data from an iterator of its own.
    - An exception is the outcome "error", unless it comes before the model's first call.

    The state is put back ahead of each rerun and at the end: the model, the global random state of
    PyTorch, NumPy and `random`, and the tensors, containers, generators and objects that `step`
    reaches through its closure, globals and `self`. That takes one copy of those tensors in host
    memory, but none of frozen weights. Other NumPy arrays, datasets, the items of lists of over
    10,000, and other libraries' objects without a `state_dict` are not put back. What `step` writes
    to a file or a logger, it writes in every rerun.

    A fix to a function that the step calls is a patch, and its rerun runs the patched function. No
    file is written. A change to the model, or to 16-bit state that the step names, is a line to run
    ahead of the first step. For anything else that is made before the step, such as a scaler, the
    fix is in words, and its rerun intercepts calls.

    `explain(trainer)` takes Transformers' `Trainer` instead, and `explain(trainer, module, data)`
    takes Lightning's, with what `fit` would get. Without a GPU, build the trainer inside `emulate`.

    - Each run has the trainer's own precision, clipping, accumulation, schedule, data order and
      loss. Afterwards, training gives the same weights as it would have. The host holds two more
      copies of the weights.
    - There are no checkpoints, logs or evaluation, and no checkpoint is resumed. Of the callbacks,
      only Lightning's accumulation scheduler and fine-tuning callbacks run, and a note names the
      others.
    - A streamed dataset's short last step of an epoch is taken. In a replay, Lightning's
      `current_epoch` and `batch_idx` start from 0.
    - Several devices, DeepSpeed, FSDP and `dataloader_iter` are refused. Use `amp_regress check`.

    Args:
        batches: A list, a `DataLoader` or an iterator, used again from the start if it runs out. An
            iterator's batches are kept in memory. Without it, `step()` is called.
        recording: A folder that a `Recorder` saved, in place of `batches`. It has its own state and
            GPU.
        steps: The optimiser steps in each run. By default 20, or as many as a longer list of
            batches holds, and no more than a `OneCycleLR` or a trainer has left. Unless you give
            it, a fix is tried for twice as many steps as the failure took, and at least four.
        gpu: The GPU to emulate. By default, the model's own or the one being emulated, else "a100".
        loss_scale: A fixed factor by which `step` multiplies its loss without a GradScaler.
        max_divergence: How far the final loss may lie from fp32's, as a share of it. "auto"
            goes by how far sound runs differ among themselves, and None allows any loss.
        allow: Rules for faults and findings to set aside, such as `["lost_updates model.py:41"]`.
        search: False stops at the cause, and tries no fixes.
        progress: Whether to name each trial on standard error, or a function to call with its name.
            By default that is on a terminal, and elsewhere a long search says what it has found.
        out: A folder for explain.json and report.html, and for `fix.patch` if a fix has a patch.

    Examples:
        >>> print(amp_regress.explain(model, step, too_large, gpu="t4"))
        The loss is not finite (1 step in fp16 on an emulated Tesla T4)
        ...
        Why: The result is too large for fp16...
        ...
        Fixes, cheapest first:
        ...
    """
    divergence = divergence_bound(max_divergence)
    rules = allow_rules(allow)
    shown = Progress(progress)
    with loop_of(
        model, step, batches, recording=recording, steps=steps, gpu=gpu, loss_scale=loss_scale
    ) as loop:
        name = plain_name(type(loop.model).__name__)
        answer = explain_loop(loop, name, loop.as_written, divergence, search, rules, shown)
    if out is not None:
        remove_earlier_patches(Path(out))
        checks.write_file(str(Path(out, "explain.json")), answer.to_json())
        checks.write_file(str(Path(out, "report.html")), answer.to_html())
        write_patches(Path(out), answer.fixes, answer.upstream)
    return answer


def explain_loop(
    loop: Loop,
    name: str,
    settings: Settings,
    divergence: float | None,
    search: bool,
    allow: Sequence[str] = (),
    progress: Progress | None = None,
) -> Explanation:
    runs: list[Run] = []  # Only the first, which has the loop's own settings.

    def new_run(*fields: Any) -> Run | None:
        wanted = Settings(*fields)
        if not can_take(wanted, loop.as_written):
            return None
        values = LineValues() if search and (wanted.patch or not runs) else None
        if values is not None:
            proposer.note_run(wanted.patch, values)
        try:
            run = Run(loop, wanted, patch=proposer[wanted.patch], values=values)
        except ValueError:  # Not every function can take new code, nor every model a cast.
            if wanted.patch:
                return None
            raise
        if not runs:
            runs.append(run)
        return run

    def widening_lines() -> list[str]:
        loop.rewind()
        return lines_that_widen(loop.variables())

    loop.rewind()  # An earlier run may have changed the weights' dtype.
    proposer = Proposer(
        Program(
            settings.precision,
            loop.setup,
            loop.has_narrow_weights,
            loss_scale=settings.loss_scale,
            is_as_written=settings.precision == loop.as_written.precision,
            widening_lines=widening_lines,
        )
    )
    described = core_loop(name, settings, loop.setup, loop.remedies, loop.has_narrow_weights)
    described.steps, described.first_step = loop.steps, loop.first_step
    described.most_steps = loop.most_steps
    described.set_proposer(proposer.propose)
    described.watch_options = diagnosis.WatchOptions(list(allow))
    described.set_divergence_bound(divergence)
    if (point := loop.resume_point) and point.is_failure:
        steps = math.ceil(len(point.batches) / loop.setup.calls_per_step)
        described.set_recorded_failure(point.failure, steps)
    progress = progress or Progress()
    known = KnownSoFar(progress.on_known)
    core = known.or_else(lambda: described.explain(new_run, search, progress.on_trial, known.note))
    respell(core, loop.spellings)
    if runs[0].exception is not None:
        core.error = raised_error(runs[0].exception)
    if point and point.spike:
        core.reproduced, note = spike_reproduction(loop, settings)
        core.notes = [*core.notes, note]
    core.notes = [*core.notes, *proposer.notes, *loop.notes]
    assert core.outcome is not None
    return Explanation(
        core.outcome,
        core.first_fault,
        core.cause,
        core.reason,
        core.fixes,
        core.headroom,
        core.emulated,
        core.unemulated_ops,
        core.reproduced,
        core.notes,
        core,
    )


def require_bound(name: str, value: float | None) -> None:
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must be at least 0, not {value}")


def divergence_bound(max_divergence: MaxDivergence) -> float | None:
    """None where it is to be measured."""
    if max_divergence == "auto":
        return None
    require_bound("max_divergence", max_divergence)
    # Not infinity, which times a control's loss of 0 would be NaN.
    return min(math.inf if max_divergence is None else max_divergence, sys.float_info.max)
