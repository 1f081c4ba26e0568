"""The changes to a loop's fp8 arithmetic that a rerun can make."""

from typing import NamedTuple


class Fp8Remedy(NamedTuple):
    name: str
    causes: tuple[str, ...]
    """It is only tried for these."""
    change: str
    pytorch: str


SATURATE = Fp8Remedy(
    "saturated_casts",
    ("fp8_stale_scale",),
    "Clamp to the fp8 format's range ahead of each cast",
    "limit = torch.finfo(dtype).max\nx_fp8 = (x * scale).clamp(-limit, limit).to(dtype)",
)
CURRENT_SCALES = Fp8Remedy(
    "current_scales",
    ("fp8_stale_scale",),
    "Take each fp8 scale from the tensor that is being cast",
    "scale = torch.finfo(dtype).max / x.abs().max().float().clamp(min=1e-12)",
)
AMAX_FLOOR = Fp8Remedy(
    "amax_floor",
    ("fp8_nonfinite_scale",),
    "Put a floor under the largest value that each fp8 scale comes from",
    "amax = amax.clamp(min=1e-12)",
)
ROW_SCALES = Fp8Remedy(
    "row_scales",
    ("fp8_outliers", "lost_precision"),
    "Use finer fp8 scales, one for each row, and e4m3 for gradients too",
    "scale = 448 / x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)  # with torchao:\n"
    'convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name("rowwise"))',
)
BF16_WEIGHT_GRADIENTS = Fp8Remedy(
    "row_scales_and_bf16_weight_gradients",
    ("fp8_outliers",),
    "Use finer fp8 scales, one for each row, and compute the weights' gradients in bf16",
    'config = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")  # with torchao',
)
NO_FAST_ACCUM = Fp8Remedy(
    "no_fast_accum",
    ("fp8_fast_accumulation", "lost_precision"),
    "Turn fast accumulation off",
    "use_fast_accum=False  # in torch._scaled_mm; with torchao, for each of its gemm_configs:\n"
    "Float8LinearConfig(gemm_config_output=Float8GemmConfig(use_fast_accum=False))",
)
FP8_REMEDIES = (
    SATURATE,
    CURRENT_SCALES,
    AMAX_FLOOR,
    ROW_SCALES,
    BF16_WEIGHT_GRADIENTS,
    NO_FAST_ACCUM,
)
