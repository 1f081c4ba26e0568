from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, Literal, TypeAlias, overload

from torch import Tensor

from amp_regress._core import Gpu
from amp_regress._core.checks import Trace

_Phase: TypeAlias = Literal["forward", "backward", "update"]
_Line: TypeAlias = tuple[str, int] | None

class _InCode:
    file: str | None
    """The file of the innermost frame outside PyTorch and amp_regress."""
    line: int | None
    """The line in that file."""
    code: str
    """The text of that line."""
    called_from: _Line
    """Your own file and line, where `file` is a library's."""

class _AtSite(_InCode):
    step: int
    """The optimiser step, counted from 0."""
    phase: _Phase
    """"forward", "backward" or "update"."""
    module: str
    """A name from `named_modules()`, or empty. A backward op has its forward op's."""
    op: str
    """The ATen op, such as "aten::addmm"."""
    model: str
    """The script's name for the model that holds `module`; empty for a step function."""
    rank: int
    """The rank of the process."""

class RaisedError(_InCode):
    """An exception that the training code raised.

    Examples:
        >>> wrong_width = [batches[0], torch.ones(8, 5)]
        >>> amp_regress.explain(model, step, wrong_width).error.type
        'RuntimeError'
    """

    type: str
    """The name of its class."""
    text: str
    """Its message."""
    def __init__(self, type: str, text: str, source: _Line, caller: _Line, /) -> None: ...

class Fault(_AtSite):
    """The first op that made a non-finite value that matters. `str` also gives its tensors.

    Examples:
        >>> fault = amp_regress.explain(model, step, too_large, search=False).first_fault
        >>> fault.kind, fault.phase, fault.module, fault.limit, fault.reference
        ('overflow', 'forward', '0', 65504.0, 100000.0)
    """

    kind: str
    """What went wrong: "overflow", "running_sum", "mask_overflow", "undefined" (as x / 0 is) or
    "came_in" (an input was not finite). For a run that stays finite, `explain` can also give
    "flushed_to_zero", "update_lost", "rounding" or "out_of_order".
    """
    dtype: str
    """The format of the result, such as "fp16"."""
    limit: float
    """That format's largest value."""
    reference: float | None
    """What the op gives on the same inputs in fp32, or in fp64 if it is an fp32 op."""
    swallowed: bool
    """Whether a later op made the value finite again, and so hid it from the loss."""
    def summary(self) -> str:
        """The line at fault, and what happened there."""

class Effect:
    """How much a finding matters.

    Examples:
        >>> layer = torch.nn.Embedding(1000, 1)
        >>> optimizer = torch.optim.SGD(layer.parameters())
        >>> with amp_regress.emulate("a100"), amp_regress.watch(layer) as watch:
        ...     for times in torch.randint(1000, (2, 256)):
        ...         rounded = times.bfloat16()
        ...         (layer(times)[:, 0] * rounded.float().sin()).sum().backward()
        ...         optimizer.step()
        >>> effect = watch.findings[0].effect
        >>> effect.on, effect.error > 0.5, effect.without < 0.01
        ('gradients', True, True)
    """

    on: str
    """One of "gradients", "state", "choices" or "outputs"."""
    error: float
    """Relative to fp32's values, in the L2 norm. For choices, it is the share that differ."""
    without: float
    """The same error with the finding's lines in fp32."""
    is_estimate: bool
    """Whether `without` is worked out, because no step could try it."""

class Measured:
    gradient_error: float | None
    output_error: float | None
    gaps: list[str]
    def summary(self) -> str: ...

class Finding(_AtSite):
    """Damage that stays finite, and is visible at one op.

    Examples:
        >>> model.bfloat16()
        Sequential(...)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
        >>> with amp_regress.emulate("a100"), amp_regress.watch(model) as watch:
        ...     for batch in batches:
        ...         model(batch.bfloat16()).mean().backward()
        ...         optimizer.step()
        >>> watch.findings[0].kind, watch.findings[0].code
        ('lost_updates', 'optimizer.step()')
    """

    kind: str
    """A name that `amp_regress help` explains, such as "lost_updates"."""
    cause: str
    """The cause that `explain` gives for it."""
    text: str
    """The damage in plain words."""
    size: float
    """The share of the quantity that is lost or wrong, up to 1."""
    modules: list[str]
    """All modules in which this line does the same, worst first."""
    advice: str
    """What usually cures it."""
    effect: Effect
    """The error with and without its line."""

class Margin(_AtSite):
    """How close one op came to overflow.

    Examples:
        >>> margin = amp_regress.explain(model, step, batches).headroom.closest[0]
        >>> margin.dtype, margin.largest * 2**margin.bits
        ('fp16', 6550...)
    """

    dtype: str
    """The format of its result."""
    largest: float
    """The largest magnitude in its result."""
    bits: float
    """How often that could double before it overflows."""

class Period:
    """The least headroom in one stretch of a run, which shows whether it is shrinking.

    Examples:
        >>> periods = amp_regress.explain(model, step, batches).headroom.periods
        >>> periods[0].first_step, periods[0].forward_bits > 10
        (0, True)
    """

    first_step: int
    """Where the stretch begins."""
    steps: int
    """Its length."""
    forward_bits: float
    """The least headroom of its forward passes."""
    backward_bits: float
    """The least headroom of its backward passes."""

class Headroom:
    """How close a run came to overflow, in bits. One bit is a factor of two.

    A dynamic loss scale is divided out, since the scaler would back off. A fixed one is not.

    Examples:
        >>> amp_regress.explain(model, step, batches).headroom.bits > 10
        True
    """

    bits: float
    """The headroom of the closest op."""
    closest: list[Margin]
    """The ten closest ops."""
    underflow_share: float | None
    """The share of fp16 gradients that became zero, in steps 0, 4, 16, 64 and every 256th."""
    periods: list[Period]
    """The run, in stretches of equal length."""
    def summary(self) -> str:
        """A line on the op that is closest to overflow, if that is in fp16."""

class Fix:
    """A change that cured the run when it was tried. amp_regress never applies it.

    Examples:
        >>> fixes = amp_regress.explain(model, step, too_large, steps=20).fixes
        >>> "bf16" in [fix.kind for fix in fixes], fixes[0].verified_steps
        (True, 20)
    """

    kind: str
    """"dynamic_scaler", "single_scaler", "fixed_scale", "fp32_lines", "fp32_modules",
    "bf16_modules", "bf16", "fp16", "fp32", "other_gpu", or "remedy" for a change to the loop.
    """
    change: str
    """The change in words."""
    patch: str
    """The diff that the rerun ran, which `git apply` takes in the working folder; or empty."""
    command: str
    """The command that the rerun ran, if it is not yours; or empty."""
    pytorch: str
    """Lines to run on a step function's `model`, besides any patch; or empty."""
    is_intercepted: bool
    """Whether no text was run, and the rerun made the change by intercepting the loop's calls.
    `pytorch` is then only a guide.
    """
    result: str
    """What the rerun measured, in words."""
    error_before: float | None
    """How far the gradients were from fp32's, or in inference the outputs, if they were finite."""
    error_after: float | None
    """The same with the fix."""
    remaining: list[Finding]
    """The findings that it leaves."""
    file: str
    """The file of the first change; empty if there is none."""
    line: int
    """The line in that file."""
    remedy: str
    """The name of the change, if its kind is "remedy"."""
    verified_steps: int
    """How many steps the rerun stayed healthy for."""
    modules: list[str]
    """The modules to keep in fp32, or in bf16."""
    multiply_add_share: float | None
    """Their share of the model's multiply-adds, without fused attention."""
    loss_scales: list[float]
    """The fixed loss scales that worked."""

class Explanation:
    outcome: str | None
    """None where the training was not seen."""
    status: int
    """The exit status: 0, 1, 2, or 130 if it was interrupted."""
    ok: bool
    verdict: str
    headline: str
    is_command: bool
    is_training: bool
    ranks: int
    interrupted: bool
    reproduced: bool | None
    unseen: str | None
    not_checked: list[str]
    cause: str
    emulated: bool
    first_fault: Fault | None
    findings: list[Finding]
    reason: str
    fixes: list[Fix]
    upstream: Fix | None
    headroom: Headroom
    measured: Measured
    unemulated_ops: list[str]
    gpu: str
    steps: int
    error: RaisedError | None
    notes: list[str]
    def summary(self, in_detail: bool, /) -> str:
        """All but the heading."""
    def details(self) -> str: ...
    def page_html(self, more_notes: list[str], /) -> str: ...
    def summary_html(self) -> str: ...
    def json(self) -> str: ...

class LearningRate:
    def __init__(self, now: float, full: float, /) -> None: ...

class WatchOptions:
    def __init__(
        self,
        allow: Sequence[str] = (),
        names_models: bool = False,
        rank: int | None = None,
        defers_cpu: bool = False,
        reads_once_a_step: bool = False,
    ) -> None: ...

class Watch:
    def __init__(self, options: WatchOptions = ...) -> None: ...
    def multiply_adds(self) -> float: ...
    def set_rank(self, rank: int, /) -> None: ...
    def has_updated_weights(self) -> bool:
        """Since the latest backward pass, even if none of their values has changed."""
    def note_schedule_ahead(self) -> None: ...
    def narrow_dtype(self) -> str: ...
    def has_fp8_products(self) -> bool: ...
    def stop(self) -> None: ...
    def enter_module(self, path: str, /) -> None: ...
    def leave_module(self) -> None: ...
    def wants_outputs(self) -> bool: ...
    def note_outputs(self, outputs: Sequence[Tensor], /) -> None: ...
    def measured(self) -> Measured: ...
    def name_tensors(self, state: Mapping[str, Tensor], /) -> None: ...
    def begin_step(self, step: int, /) -> None: ...
    def note_learning_rates(self, rates: list[LearningRate], /) -> None: ...
    def set_loss_scale(self, scale: float, is_dynamic: bool, /) -> None: ...
    def first_fault(self) -> Fault | None: ...
    def findings(self) -> list[Finding]: ...
    def transfers(self) -> int:
        """How often it has read values from a device."""
    def headroom(self) -> Headroom: ...

class Trial:
    broke_down: bool
    has_fault: bool
    trace: Trace
    has_findings: bool
    def __init__(self, trace: Trace, watch: Watch | None = None) -> None: ...
    def add_findings_of(self, other: Trial, /) -> None: ...

class Evidence:
    outcome: str
    nonfinite_state: Fault | None
    trace: Trace
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, watch: Watch, trace: Trace, state: Mapping[str, Tensor], /) -> None: ...

class Wish(_AtSite):
    """As in harness/diagnosis/reruns/patch.h, and so is `Patch`."""

    kind: str
    remedy: str
    cause: str
    base: int
    problem: str
    made_at: _Line
    in_library: bool
    modules: list[str]
    loss_scale: float | None
    def __init__(self, kind: str, /) -> None: ...

class Patch:
    id: int
    def __init__(
        self, id: int, change: str, diff: str, command: str, setup: str, file: str, line: int, /
    ) -> None: ...

class TrainingLoop:
    """Its callbacks get the fields of `Settings`."""

    steps: int
    first_step: int
    has_16_bit_weights: bool
    casts_by_hand: bool
    most_steps: int | None
    is_training: bool
    watch_options: WatchOptions
    def __init__(self, cell: str, gpu: Gpu, loss_scale: float | None, /) -> None: ...
    def set_proposer(self, propose: Callable[[Wish], list[Patch]], /) -> None: ...
    def steps_to_verify(self, evidence: Evidence, /) -> int: ...
    def set_recorded_failure(self, text: str, steps: int, /) -> None: ...
    def set_divergence_bound(self, bound: float | None, /) -> None:
        """None, as at first, measures it."""
    def add_remedy(self, name: str, change: str, pytorch: str, only_for: str, /) -> None: ...
    def explain(
        self,
        new_run: Callable[..., object],
        search: bool,
        progress: Callable[[str], object],
        on_known: Callable[[Explanation], object],
        /,
    ) -> Explanation: ...
    def explain_watched(
        self,
        evidence: Evidence,
        run_whole: Callable[[tuple[Any, ...], int, bool], Trial | None],
        progress: Callable[[str], object],
        on_known: Callable[[Explanation], object],
        /,
    ) -> Explanation: ...
    def without_reruns(self, evidence: Evidence, /) -> Explanation: ...

def most_telling(explanations: Sequence[Explanation], /) -> int: ...
def printable(text: str, /) -> str: ...
def torch_messages_in(text: str, /) -> dict[str, bool]: ...
def describe_findings(findings: Sequence[Finding], /) -> str: ...
def first_nonfinite_in(state: Mapping[str, Tensor], watch: Watch, /) -> Fault | None: ...
def visit_frames(visit: Callable[[FrameType], object] | None, /) -> None: ...
def read_python_frames(owner_of: Callable[[str], str], /) -> None: ...
