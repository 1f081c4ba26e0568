#include "harness/diagnosis/shadow/op_traits.h"

#include <algorithm>
#include <unordered_map>

#include "harness/dispatch/op_call.h"
#include "harness/io/names.h"

namespace amp_regress {
namespace {

bool is_among(std::string_view name, std::string_view names) {
  return std::ranges::count(split(names, ' '), name) != 0;
}

bool has_any_word(std::string_view name, std::string_view words) {
  return std::ranges::any_of(split(words, ' '),
                             [&](const std::string& word) { return has_word(name, word); });
}

Treatment treatment_of(const c10::OperatorHandle& op, std::string_view name, Role role) {
  const c10::FunctionSchema& schema = op.schema();
  // Another library's op may talk to other processes, or write what its schema does not tell.
  if (!schema.name().starts_with("aten::")) return Treatment::unknown;
  if (name.find("scaled_dot_product") != std::string_view::npos && !has_word(name, "math")) {
    return Treatment::attention;
  }
  if (name == "native_dropout") return Treatment::dropout;
  if (name == "_scaled_mm") return Treatment::scaled_product;
  if (is_among(name, "mm addmm bmm baddbmm") && schema.argumentIndexWithName("out_dtype")) {
    return Treatment::widening_product;
  }
  const bool is_fused_layer = has_any_word(name, "attention rnn lstm gru dropout rrelu");
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    return is_fused_layer ? Treatment::unknown : Treatment::fresh;
  }
  if (name.starts_with("new_") || name.ends_with("_like") || name == "zero" ||
      has_any_word(name, "empty resize")) {
    return Treatment::fresh;
  }
  if (role == Role::copy) return Treatment::cast;
  if (is_among(name, "sign sgn round floor ceil trunc floor_divide heaviside gt ge lt le") ||
      is_among(name, "bucketize searchsorted") || has_word(name, "quantize") ||
      schema.argumentIndexWithName("rounding_mode")) {
    return Treatment::decision;
  }
  const bool gives_indices = schema.returns().size() == 2 && (name == "max" || name == "min");
  if (gives_indices || is_among(name, "argmax argmin argsort sort topk")) return Treatment::ranking;
  const bool only_moves =
      role == Role::move || role == Role::lookup || role == Role::fill ||
      is_among(name, "abs index_copy slice_backward select_backward threshold_backward");
  return only_moves ? Treatment::move : Treatment::compute;
}

std::optional<Operation> product_in(std::string_view name) {
  if (has_any_word(name, "conv conv1d conv2d conv3d convolution")) return Operation::convolution;
  // In inference mode, ops such as linear come whole. cdist expands its squares into a product.
  const bool multiplies = has_any_word(
      name,
      "mm addmm bmm baddbmm addbmm matmul linear bilinear trilinear einsum tensordot cdist "
      "euclidean");
  return multiplies && !has_word(name, "upsample") ? std::optional(Operation::matrix_product)
                                                   : std::nullopt;
}

}  // namespace

const OpTraits& traits_of(const c10::OperatorHandle& op, const c10::FunctionSchema& schema) {
  thread_local std::unordered_map<const c10::FunctionSchema*, OpTraits> known;
  const auto [entry, is_new] = known.try_emplace(&schema);
  if (!is_new) return entry->second;
  const std::string_view name = base_name(schema);
  const Role role = role_of(name);
  return entry->second = {
             .name = name,
             .treatment = treatment_of(op, name, role),
             .role = role,
             .product = product_in(name),
             .ignores_first = name == "copy" || name == "fill",
             .self_decides = is_among(name,
                                      "threshold_backward hardtanh_backward leaky_relu_backward "
                                      "hardsigmoid_backward hardshrink_backward"),
             .adds = is_addition(role) || role == Role::move || role == Role::inner_sum ||
                     role == Role::residual_loss};
}

}  // namespace amp_regress
