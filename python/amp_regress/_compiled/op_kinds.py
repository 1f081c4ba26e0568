"""What Inductor does with each op, and which dtypes the op gives in eager mode."""

import enum
import functools
from typing import Any

import torch

from amp_regress._torch.dispatch import Op, name_of, written_arguments
from amp_regress._torch.tensors import unobserved

NARROW = (torch.float16, torch.bfloat16)


class Kind(enum.Enum):
    VIEW = enum.auto()
    SHAPE = enum.auto()
    """It reads no values."""
    ARITHMETIC = enum.auto()
    """It is fused with its neighbours, and computes in fp32."""
    MOVE = enum.auto()
    """It is fused too, but only picks among the values that it is given."""
    KERNEL = enum.auto()
    """It reads and writes memory, as a matrix product does."""
    SYNC = enum.auto()
    """A kernel whose result Python needs, which ends Dynamo's graph."""


_ROWS = {
    Kind.VIEW: "_unsafe_view t transpose squeeze unsqueeze detach as_strided",
    Kind.SHAPE: """
        arange linspace full
        empty empty_strided empty_like zeros zeros_like ones ones_like rand_like randn_like
        randint_like new_empty new_empty_strided new_zeros new_ones is_same_size is_pinned
        _fused_sdp_choice _has_compatible_shallow_copy_type _has_same_storage_numel""",
    Kind.ARITHMETIC: """
        _to_copy copy masked_fill floor_divide
        gelu gelu_backward elu elu_backward celu glu glu_backward leaky_relu leaky_relu_backward
        hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward
        mish mish_backward softplus softplus_backward silu silu_backward _prelu_kernel
        _prelu_kernel_backward log_sigmoid_forward native_dropout native_dropout_backward
        sum mean prod var std var_mean std_mean logsumexp linalg_vector_norm norm
        _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
        native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
        _fused_rms_norm _fused_rms_norm_backward embedding_dense_backward
        nll_loss_forward nll_loss_backward mse_loss mse_loss_backward smooth_l1_loss
        smooth_l1_loss_backward huber_loss huber_loss_backward binary_cross_entropy
        binary_cross_entropy_backward binary_cross_entropy_with_logits""",
    Kind.MOVE: """
        clone where neg abs relu maximum minimum amax amin max min argmax argmin index gather
        index_select embedding flip roll repeat tril triu constant_pad_nd slice_backward
        select_backward slice_scatter select_scatter threshold_backward""",
    # These are pointwise, but Inductor calls eager's kernel for them.
    Kind.KERNEL: "digamma polygamma igamma igammac angle frexp",
    Kind.SYNC: """
        _local_scalar_dense is_nonzero equal allclose nonzero masked_select bincount _unique2
        unique_consecutive unique_dim""",
}
KINDS = {name: kind for kind, names in _ROWS.items() for name in names.split()}
# Inductor stores a sum in its own dtype. It computes a mean or a variance from an fp32 sum.
STORED_REDUCTIONS = ("sum", "prod")


@functools.cache
def base_name(op: Op) -> str:
    """ "add" for `add`, `add_` and `_foreach_add_`."""
    return name_of(op).removeprefix("_foreach_").removesuffix("_")


@functools.cache
def is_in_place(op: Op) -> bool:
    return bool(written_arguments(op))


@functools.cache
def kind_of(op: Op) -> Kind:
    """An op that is not known to be fused keeps its eager numerics."""
    name = base_name(op)
    if op is torch.ops.aten.view.dtype or any(place for place, _ in written_arguments(op)):
        return Kind.KERNEL
    if op.is_view:
        return Kind.VIEW
    if name in KINDS:
        return KINDS[name]
    overloads = getattr(torch.ops.aten, name, None) if "::" not in name else None
    is_pointwise = overloads is not None and any(
        torch.Tag.pointwise in getattr(overloads, each).tags for each in overloads.overloads()
    )
    return Kind.ARITHMETIC if is_pointwise else Kind.KERNEL


def _signature(value: Any) -> Any:
    """All that an argument contributes to the dtype of a result."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim == 0
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    return value if isinstance(value, torch.dtype | bool) else type(value)


def _without_values(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_like(value, device="meta")
    if isinstance(value, tuple | list):
        return list(map(_without_values, value))
    return torch.device("meta") if isinstance(value, torch.device) else value


def flat(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


_result_dtypes: dict[Any, list[torch.dtype | None]] = {}


def result_dtypes(op: Op, args: Any, kwargs: dict[str, Any]) -> list[torch.dtype | None] | None:
    """None if PyTorch cannot tell without values, or refuses the call."""
    key = op, _signature(args), tuple(kwargs), _signature(list(kwargs.values()))
    if key not in _result_dtypes:
        try:
            with unobserved():
                named = {name: _without_values(value) for name, value in kwargs.items()}
                result = op(*_without_values(args), **named)
        except Exception:  # The real call raises it again, if it is the call's fault.
            return None
        _result_dtypes[key] = [getattr(each, "dtype", None) for each in flat(result)]
    return _result_dtypes[key]
