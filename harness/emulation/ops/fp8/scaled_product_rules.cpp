// What CUDA asks of a call of _scaled_mm: PyTorch's checks, then those of cuBLAS or CUTLASS. The
// messages are theirs, so that code which catches one behaves as on the GPU.
#include <ATen/ATen.h>
#include <ATen/BlasBackend.h>
#include <ATen/ceil_div.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/ops/cuda_kernel.h"
#include "harness/emulation/ops/fp8/scaled_product.h"
#include "harness/emulation/torch_release.h"

namespace amp_regress {
namespace {

using Recipe = at::blas::ScalingType;

// PyTorch 2.10 to 2.13 check scale_result and then drop it. Later ones also have fp32 results of
// row-wise products, and any layout on Blackwell.
constexpr bool is_since_2_14 = is_torch_since(14);

constexpr std::int64_t alignment = 16;

// In the order in which _scaled_mm tries them.
constexpr auto recipe_pairs =
    std::to_array<std::pair<Recipe, Recipe>>({{Recipe::TensorWise, Recipe::TensorWise},
                                              {Recipe::RowWise, Recipe::RowWise},
                                              {Recipe::BlockWise128x128, Recipe::BlockWise1x128},
                                              {Recipe::BlockWise1x128, Recipe::BlockWise128x128},
                                              {Recipe::BlockWise1x128, Recipe::BlockWise1x128},
                                              {Recipe::BlockWise1x32, Recipe::BlockWise1x32}});

std::int64_t blocks_in(std::int64_t size, std::int64_t block = 128) {
  return at::ceil_div(size, block);
}

// An operand and its scale, turned so that sums run along the rows of both.
struct ScaledOperand {
  at::Tensor matrix;
  at::Tensor scale;
  Recipe recipe = Recipe::TensorWise;

  [[nodiscard]] std::int64_t rows() const { return matrix.size(0); }
  [[nodiscard]] std::int64_t blocks() const { return blocks_in(matrix.size(1)); }
  /// Scales of blocks of 32 lie in tiles of 128 rows and 4 blocks.
  [[nodiscard]] std::int64_t swizzled_count() const { return 512 * blocks_in(rows()) * blocks(); }
};

bool has_layout(const at::Tensor& scale, at::IntArrayRef sizes, at::IntArrayRef strides) {
  return scale.scalar_type() == at::kFloat && scale.sizes() == sizes &&
         (sizes[0] <= 1 || scale.stride(0) == strides[0]) &&
         (sizes[1] <= 1 || scale.stride(1) == strides[1]);
}

// _scaled_mm_v2 pads the rows of 128 x 128 scales to 16 bytes.
bool fits_recipe(const ScaledOperand& operand, bool is_padded) {
  const at::Tensor& scale = operand.scale;
  const std::int64_t rows = operand.rows();
  const auto width = at::round_up<std::int64_t>(operand.blocks(), is_padded ? 4 : 1);
  if (!c10::isFloat8Type(operand.matrix.scalar_type())) return false;
  switch (operand.recipe) {
    case Recipe::TensorWise:
      return scale.scalar_type() == at::kFloat && scale.numel() == 1;
    case Recipe::RowWise:
      return has_layout(scale, {rows, 1}, {1, 1});
    case Recipe::BlockWise1x128:
      return has_layout(scale, {rows, operand.blocks()}, {1, rows});
    case Recipe::BlockWise128x128:
      return has_layout(scale, {blocks_in(rows), width}, {width, 1});
    default:
      return scale.scalar_type() == at::kFloat8_e8m0fnu && scale.is_contiguous() &&
             scale.numel() == operand.swizzled_count();
  }
}

// One value, or one for each row and block.
at::Tensor plain_scales(const ScaledOperand& operand) {
  const at::Tensor& scale = operand.scale;
  switch (operand.recipe) {
    case Recipe::TensorWise:
      return scale.reshape({1, 1});
    case Recipe::BlockWise128x128:
      return scale.repeat_interleave(128, 0)
          .slice(0, 0, operand.rows())
          .slice(1, 0, operand.blocks());
    case Recipe::BlockWise1x32:
      return scale.to(at::kFloat)
          .view({blocks_in(operand.rows()), operand.blocks(), 32, 4, 4})
          .permute({0, 3, 2, 1, 4})
          .reshape({128 * blocks_in(operand.rows()), 4 * operand.blocks()})
          .slice(0, 0, operand.rows());
    default:
      return scale;
  }
}

std::string invalid_scaling(const ScaledOperand& a, const ScaledOperand& b,
                            const at::Tensor& scale_a, const at::Tensor& scale_b) {
  const auto facts = [](const char* name, const at::Tensor& matrix, const at::Tensor& scale) {
    return c10::str(name, ".dtype()=", matrix.scalar_type(), ", scale_", name,
                    ".dtype()=", scale.scalar_type(), ", scale_", name, ".size()=", scale.sizes(),
                    ", scale_", name, ".stride()=", scale.strides());
  };
  constexpr const char* types = " scaling, a and b should be float8, scales should be float";
  return c10::str("Invalid scaling configuration.\n- For TensorWise", types, " and singletons.",
                  "\n- For RowWise", types, ", scale_a should be (", a.rows(),
                  ", 1) and scale_b should be (1, ", b.rows(), "), and both should be contiguous.",
                  "\n- For BlockWise 1x128", types, ", scale_a should be (", a.rows(), ", ",
                  a.blocks(), ") and scale_b should be (", b.blocks(), ", ", b.rows(),
                  "), and both should be outer-dim-major.\n- For BlockWise 128x128", types,
                  ", scale_a should be (", blocks_in(a.rows()), ", ", a.blocks(),
                  ") and scale_b should be (", b.blocks(), ", ", blocks_in(b.rows()),
                  "), and both should be near-inner-dim-major (with 16-byte aligned strides).",
                  "\n- For Blockwise 1x32", types, "8_e8m0fnu, scale_a should have ",
                  a.swizzled_count(), " elements and scale_b should have ", b.swizzled_count(),
                  " elements, and both should be contiguous.\nGot ", facts("a", a.matrix, scale_a),
                  ", ", facts("b", b.matrix, scale_b));
}

// _scaled_mm tells the recipes by the scales' shapes.
void infer_recipes(const OpCall& call, ScaledOperand& a, ScaledOperand& b) {
  const at::Tensor scale_b = tensor_named(call, "scale_b");
  a.scale = tensor_named(call, "scale_a");
  for (const auto& pair : recipe_pairs) {
    std::tie(a.recipe, b.recipe) = pair;
    b.scale = b.recipe == Recipe::BlockWise1x32 ? scale_b : scale_b.t();
    if (fits_recipe(a, false) && fits_recipe(b, false)) return;
  }
  TORCH_CHECK(false, invalid_scaling(a, b, a.scale, scale_b));
}

// _scaled_mm_v2 is told them, and wants each kind of scale the same way round for both operands.
void read_recipes(const OpCall& call, ScaledOperand& a, ScaledOperand& b) {
  const auto read = [&](const std::string& side, ScaledOperand& operand) {
    const std::vector<at::Tensor> scales = call.find("scale_" + side)->toTensorVector();
    const std::vector<std::int64_t> recipes = call.find("recipe_" + side)->toIntVector();
    TORCH_CHECK_VALUE(scales.size() == 1 && recipes.size() == 1,
                      "Invalid scaling configuration.\nA float8 matrix takes one scale and one "
                      "recipe.");
    operand.recipe = static_cast<Recipe>(recipes[0]);
    const bool is_turned = operand.recipe == Recipe::BlockWise128x128 ||
                           (operand.recipe == Recipe::RowWise && side == "b");
    operand.scale = is_turned && scales[0].dim() == 2 ? scales[0].t() : scales[0];
    TORCH_CHECK_VALUE(operand.recipe != Recipe::BlockWise1x32 ||
                          call.find("swizzle_" + side)->toIntVector() == std::vector<int64_t>{1},
                      "scale_", side, " must be swizzled to SWIZZLE_32_4_4 format");
    return scales[0];
  };
  const at::Tensor scale_a = read("a", a);
  const at::Tensor scale_b = read("b", b);
  TORCH_CHECK_VALUE(std::ranges::count(recipe_pairs, std::pair(a.recipe, b.recipe)) != 0,
                    invalid_scaling(a, b, scale_a, scale_b));
  const auto check = [](const char* name, const ScaledOperand& operand, const at::Tensor& given) {
    TORCH_CHECK_VALUE(operand.recipe != Recipe::TensorWise || fits_recipe(operand, true), name,
                      " must have 1 Float element");
    TORCH_CHECK_VALUE(fits_recipe(operand, true), name,
                      " must have shape, strides and dtype that fit its recipe, got ",
                      given.sizes(), ", ", given.strides(), " and ", given.scalar_type());
  };
  check("scale_a", a, scale_a);
  check("scale_b", b, scale_b);
}

Granularity granularity_of(Recipe recipe) {
  if (recipe == Recipe::TensorWise) return Granularity::tensor;
  if (recipe == Recipe::RowWise) return Granularity::row;
  return recipe == Recipe::BlockWise1x32 ? Granularity::block_of_32 : Granularity::block_of_128;
}

// The first form raises RuntimeError, and the second ValueError.
template <typename... Words>
void require(const OpCall& call, bool holds, const Words&... words) {
  TORCH_CHECK_VALUE(holds || call.find("recipe_a") == nullptr, words...);
  TORCH_CHECK(holds, words...);
}

void check_sizes_and_types(const OpCall& call, const ScaledProduct& product) {
  const at::Tensor& a = product.a;
  const at::Tensor& b = product.b;
  const at::Tensor& bias = product.bias;
  require(call, !bias.defined() || bias.numel() == b.size(1), "Bias must be size ", b.size(1),
          " but got ", bias.defined() ? bias.numel() : 0);
  require(call, a.size(1) % alignment == 0,
          "Expected trailing dimension of mat1 to be divisible by 16 but got mat1 shape: (",
          a.size(0), "x", a.size(1), ").");
  require(call, b.size(1) % alignment == 0, "mat2 shape (", b.size(0), "x", b.size(1),
          ") must be divisible by 16");
  TORCH_CHECK_VALUE(a.scalar_type() != at::kFloat8_e5m2 || b.scalar_type() != at::kFloat8_e5m2,
                    "Multiplication of two Float8_e5m2 matrices is not supported");
  if (!bias.defined()) return;
  const at::ScalarType type = product.result_type;
  require(call, type != at::kFloat, "Bias is not supported when out_dtype is set to Float32");
  require(call, is_low_precision(bias.scalar_type()), "Bias must be BFloat16 or Half, but got ",
          bias.scalar_type());
  require(call, !is_low_precision(type) || bias.scalar_type() == type, "Bias must be ",
          type == at::kHalf ? "Float16" : "BFloat16", " to compute ", type, " output, but got ",
          bias.scalar_type());
}

bool is_row_major(const at::Tensor& matrix) {
  return matrix.is_contiguous() || (matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1));
}

// PyTorch hands cuBLAS a row-major copy of a matrix that is neither.
bool is_aligned_for_fp8(const at::Tensor& matrix) {
  const bool by_rows = is_row_major(matrix);
  if (!by_rows && !is_row_major(matrix.t())) return true;
  const std::int64_t axis = by_rows ? 0 : 1;
  return matrix.storage_offset() % alignment == 0 &&
         (matrix.size(axis) == 1 || matrix.stride(axis) % alignment == 0);
}

void check_for_cutlass(const ScaledProduct& product) {
  const at::ScalarType type = product.result_type;
  TORCH_CHECK_VALUE(is_low_precision(type) || (is_since_2_14 && type == at::kFloat), "Only ",
                    is_since_2_14 ? "bf16, fp16, and fp32" : "bf16 and fp16",
                    " high precision output types are supported for row-wise scaling.");
  const at::Tensor& a = product.a;
  const at::Tensor& b = product.b;
  // Without a message, the macro quotes its condition, as it does in PyTorch's kernel.
  TORCH_CHECK(a.dtype() == at::kFloat8_e4m3fn || a.dtype() == at::kFloat8_e5m2);
  TORCH_CHECK(b.dtype() == at::kFloat8_e4m3fn);
  TORCH_CHECK(a.stride(1) == 1);
  TORCH_CHECK(a.stride(0) >= a.size(1));
  TORCH_CHECK(b.stride(0) == 1);
  TORCH_CHECK(b.stride(1) >= b.size(0));
  TORCH_CHECK(is_aligned_for_fp8(a) && is_aligned_for_fp8(b), "cutlass cannot implement");
}

void check_for_cublas(const ScaledProduct& product, Capability capability) {
  const at::Tensor& a = product.a;
  const at::Tensor& b = product.b;
  TORCH_CHECK(
      (is_since_2_14 && capability.major >= 10) ||
          ((is_row_major(a) || !is_row_major(a.t())) && is_row_major(b.t())),
      "Only multiplication of row-major and column-major matrices is supported by cuBLASLt");
  const auto needs = [](bool holds, const char* what) {
    TORCH_CHECK(holds,
                "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling "
                "`cublasLtMatmulAlgoGetHeuristic` (cuBLAS needs ",
                what, ")");
  };
  needs(is_fp8(a.scalar_type()) && is_fp8(b.scalar_type()), "float8_e4m3fn or float8_e5m2");
  needs(is_aligned_for_fp8(a) && is_aligned_for_fp8(b),
        "each matrix and its leading dimension aligned to 16 bytes");
  const at::ScalarType type = product.result_type;
  const bool can_give_fp8 = product.granularity == Granularity::tensor &&
                            (type == a.scalar_type() || type == b.scalar_type());
  needs(type == at::kFloat || is_low_precision(type) || can_give_fp8,
        "a result in bf16, fp16 or fp32, or with per-tensor scales in an operand's dtype");
  if (product.granularity == Granularity::block_of_128) {
    needs(capability.major == 9, "compute capability 9.0 for blocks of 128");
    needs(a.size(0) % 4 == 0, "a multiple of 4 rows for blocks of 128");
  }
  needs(product.granularity != Granularity::block_of_32 || capability.major >= 10,
        "compute capability 10.0 for blocks of 32");
}

at::ScalarType result_type_in(const OpCall& call) {
  const auto asked = call.find("out_dtype")->toOptional<at::ScalarType>();
  const at::Tensor out = tensor_named(call, "out");
  if (!out.defined()) return asked.value_or(tensor_named(call, "self").scalar_type());
  require(call, !asked || asked == out.scalar_type(), "out_dtype must match output matrix type");
  return out.scalar_type();
}

void check_matrices(const OpCall& call, const at::Tensor& a, const at::Tensor& b) {
  require(call, a.dim() == 2, "mat1 must be a matrix");
  require(call, b.dim() == 2, "mat2 must be a matrix");
  require(call, a.size(1) == b.size(0), "mat1 and mat2 shapes cannot be multiplied (", a.size(0),
          "x", a.size(1), " and ", b.size(0), "x", b.size(1), ")");
  if (a.scalar_type() == at::kFloat4_e2m1fn_x2) refuse_as_unemulated(call, "fp4");
}

}  // namespace

Accumulation accumulation_in(const OpCall& call) {
  return call.find("use_fast_accum")->toBool() ? Accumulation::fast : Accumulation::promoted;
}

void refuse_as_unemulated(const OpCall& call, std::string_view what) {
  Emulation::current()->note_unemulated(c10::str(call.schema().name(), " (", what, ")"));
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("amp_regress does not emulate ", call.schema().name(), " with ", what));
}

ScaledProduct scaled_product_in(const OpCall& call, const Profile& profile) {
  const bool has_recipes = call.find("recipe_a") != nullptr;
  constexpr const char* needs_fp8 =
      "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, "
      "or ROCm MI300+";
  TORCH_CHECK_NOT_IMPLEMENTED(profile.fp8_cores || !has_recipes, needs_fp8);
  TORCH_CHECK(profile.fp8_cores, needs_fp8);
  ScaledProduct product{.a = tensor_named(call, "self"),
                        .b = tensor_named(call, "mat2"),
                        .bias = tensor_named(call, "bias"),
                        .result_type = result_type_in(call),
                        .accumulation = accumulation_in(call)};
  check_matrices(call, product.a, product.b);

  ScaledOperand a{.matrix = product.a};
  ScaledOperand b{.matrix = product.b.t()};
  has_recipes ? read_recipes(call, a, b) : infer_recipes(call, a, b);
  product.granularity = granularity_of(a.recipe);
  product.scale_a = plain_scales(a);
  product.scale_b = plain_scales(b).t();
  if (const at::Tensor scale = tensor_named(call, "scale_result"); scale.defined()) {
    TORCH_CHECK(scale.numel() == 1 && scale.scalar_type() == at::kFloat,
                "scale_result must be a float scalar");
    if (is_since_2_14 && is_fp8(product.result_type)) product.scale_result = scale;
  }
  check_sizes_and_types(call, product);
  if (product.a.numel() == 0 || product.b.numel() == 0) return product;

  const bool is_hopper = profile.capability.major == 9;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !has_recipes || is_hopper || product.granularity != Granularity::block_of_128,
      "DeepSeek style (1x128, 128x128) scaling only supported in CUDA for SM90");
  // From CUDA 12.9 on, cuBLAS takes Hopper's row-wise products.
  if (product.granularity == Granularity::row && !is_hopper) {
    check_for_cutlass(product);
  } else {
    check_for_cublas(product, profile.capability);
  }
  return product;
}

}  // namespace amp_regress
