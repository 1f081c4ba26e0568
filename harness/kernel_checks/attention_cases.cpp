#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <cmath>
#include <limits>

#include "harness/kernel_checks/attention_bounds.h"
#include "harness/kernel_checks/kernel_cases.h"

namespace amp_regress {
namespace {

constexpr double masked_out = -std::numeric_limits<double>::infinity();
constexpr std::int64_t sequences = 2;
constexpr std::int64_t heads = 2;

enum class Mask : std::uint8_t { none, causal, padding, scattered, additive };

struct Shape {
  const char* name;
  std::int64_t queries;
  std::int64_t keys;
  Mask mask = Mask::none;
  std::int64_t width = 64;
  std::int64_t key_heads = heads;
  double deviation = 1;  ///< Of queries and keys.
  double offset = 0;     ///< Added to the queries, and taken from the keys.
};

// No row is masked throughout, because the backends do not agree on its result.
constexpr auto shapes = std::to_array<Shape>({
    {.name = "whole tiles", .queries = 128, .keys = 128},
    {.name = "ragged lengths", .queries = 37, .keys = 131, .width = 40},
    {.name = "one query", .queries = 1, .keys = 259},
    {.name = "causal", .queries = 133, .keys = 133, .mask = Mask::causal, .width = 32},
    {.name = "padded sequences", .queries = 35, .keys = 136, .mask = Mask::padding},
    {.name = "a scattered mask", .queries = 35, .keys = 75, .mask = Mask::scattered},
    {.name = "an additive mask", .queries = 35, .keys = 72, .mask = Mask::additive},
    {.name = "shared keys and values", .queries = 35, .keys = 67, .key_heads = 1},
    {.name = "logits in the hundreds", .queries = 35, .keys = 131, .deviation = 8},
    // Ahead of the scale, these products are also past fp16's limit.
    {.name = "logits near -9000", .queries = 35, .keys = 67, .deviation = 0.25, .offset = 34},
});

// As the call takes it: boolean, or to be added, or undefined.
at::Tensor draw_mask(const Shape& shape, Format format, Random& random) {
  const std::array sizes{sequences, std::int64_t{1}, shape.queries, shape.keys};
  const at::Tensor columns = at::arange(shape.keys);
  switch (shape.mask) {
    case Mask::padding:  // The short sequence leaves whole tiles of keys masked.
      return (columns < at::tensor({shape.keys - 3, std::int64_t{5}}).view({sequences, 1, 1, 1}))
          .expand(sizes)
          .contiguous();
    case Mask::scattered:
      return (random.bernoulli(sizes, 0.3) > 0).logical_or(columns == shape.keys - 1);
    case Mask::additive:
      return draw_in(format, random, sizes, 0, 2).masked_fill(columns % 5 == 0, -8192);
    default:
      return {};
  }
}

at::Tensor additive(const Shape& shape, const at::Tensor& mask) {
  if (mask.defined() && mask.scalar_type() != at::kBool) return mask;
  at::Tensor kept = mask.defined() ? mask : at::ones({shape.queries, shape.keys}, at::kBool);
  if (shape.mask == Mask::causal) kept = kept.tril();
  return at::zeros(kept.sizes(), at::kDouble).masked_fill(kept.logical_not(), masked_out);
}

// For flash, efficient, cudnn and math.
using Switches = std::array<bool, 4>;

Switches swap_switches(const Switches& wanted) {
  at::Context& torch = at::globalContext();
  const Switches before{torch.userEnabledFlashSDP(), torch.userEnabledMemEfficientSDP(),
                        torch.userEnabledCuDNNSDP(), torch.userEnabledMathSDP()};
  torch.setSDPUseFlash(wanted[0]);
  torch.setSDPUseMemEfficient(wanted[1]);
  torch.setSDPUseCuDNN(wanted[2]);
  torch.setSDPUseMath(wanted[3]);
  return before;
}

// LibTorch warns of each backend's reasons for declining, which here is no news.
struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

at::Tensor attend(AttentionBackend backend, const Shape& shape, const Tensors& x,
                  const at::Tensor& host_mask) {
  using enum AttentionBackend;
  const bool is_causal = shape.mask == Mask::causal;
  const bool shares_heads = shape.key_heads != heads;
  std::optional<at::Tensor> mask;
  if (host_mask.defined()) {
    const at::Tensor given = backend == math ? additive(shape, host_mask) : host_mask;
    mask = given.to(x[0].device(), given.is_floating_point() ? x[0].scalar_type() : at::kBool);
  }
  if (backend == math) {
    return std::get<0>(at::_scaled_dot_product_attention_math(x[0], x[1], x[2], mask, 0, is_causal,
                                                              {}, {}, shares_heads));
  }
  const auto call = [&](auto op) {
    return op(x[0], x[1], x[2], mask, 0, is_causal, std::nullopt, shares_heads);
  };
  if (backend == chosen) return call(at::scaled_dot_product_attention);

  const Switches before =
      swap_switches({backend == flash, backend == efficient, backend == cudnn, false});
  const auto restore = c10::make_scope_exit([&] { swap_switches(before); });
  try {
    NoWarnings silence;
    const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    call(at::_fused_sdp_choice);
  } catch (const c10::Error&) {  // It only chooses, so this is no kernel's failure.
    return {};
  }
  return call(at::scaled_dot_product_attention);
}

}  // namespace

std::vector<KernelCase> attention_cases(AttentionBackend backend, Format format, Random& random) {
  std::vector<KernelCase> cases;
  for (const Shape& shape : shapes) {
    const std::array query_sizes{sequences, heads, shape.queries, shape.width};
    const std::array key_sizes{sequences, shape.key_heads, shape.keys, shape.width};
    const Tensors operands{draw_in(format, random, query_sizes, shape.offset, shape.deviation),
                           draw_in(format, random, key_sizes, -shape.offset, shape.deviation),
                           draw_in(format, random, key_sizes)};
    const at::Tensor output_gradient = draw_in(format, random, query_sizes);
    const at::Tensor mask = draw_mask(shape, format, random);
    const double scale = 1 / std::sqrt(static_cast<double>(shape.width));
    cases.push_back({.name = shape.name,
                     .operand_names = {"the query", "the key", "the value"},
                     .operands = operands,
                     .output_gradient = output_gradient,
                     .kernel = [=](const Tensors& x) { return attend(backend, shape, x, mask); },
                     .expected = attention_bounds(operands, additive(shape, mask), scale,
                                                  output_gradient, format)});
  }
  return cases;
}

}  // namespace amp_regress
