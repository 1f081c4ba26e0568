#include "harness/diagnosis/watch/mask_values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "harness/diagnosis/observed/masks.h"
#include "harness/diagnosis/observed/tensor_facts.h"

namespace amp_regress {
namespace {

constexpr std::size_t mask_values_kept = 16;
// A mask stays this close to its value, as a share of it, once it is cast and scores are added.
constexpr double mask_drift = 1.0 / 32;
// Further from the limit than this factor, a mask is in nobody's way and is not looked for.
constexpr double masks_matter_within = 256;

bool is_near_mask(double value, double mask) {
  return std::abs(value - mask) <= mask_drift * std::abs(mask);
}

bool fills_part(std::string_view op) {
  constexpr std::array<std::string_view, 4> ops{"constant_pad_nd", "index_fill", "masked_fill",
                                                "scalar_tensor"};  // torch.where's.
  return std::ranges::find(ops, op) != ops.end();
}

bool fills_all(std::string_view op) { return op == "fill" || has_word(op, "full"); }

// Zeros and one negative value, as in a buffer that was filled before the watch began.
bool is_additive_mask(const Operand& operand) {
  const ValueRange& range = operand.range();
  if (range.highest > 0 || operand.tensor.requires_grad()) return false;
  if (operand.tensor.element_size() == 1) return false;     // fp8 holds no mask.
  if (operand.tensor.is_meta()) return range.highest == 0;  // A stand-in has only its range.
  const double masked = nonzeros_in(operand.tensor.eq(range.lowest));
  return masked > 1 && masked == nonzeros_in(operand.tensor);
}

}  // namespace

void MaskValues::learn(double value) {
  if (std::abs(value) < least_mask_size || is_known(value)) return;
  if (values_.size() == mask_values_kept) values_.erase(values_.begin());
  values_.push_back(value);
}

void MaskValues::learn_from_fill(const ObservedOp& op, const ValueRange& range) {
  const bool is_partial = fills_part(op.base_name());
  if (!is_partial && !fills_all(op.base_name())) return;
  const Operand* const self = is_partial ? op.input("self") : nullptr;
  if (self == nullptr || range.lowest < self->range().lowest) learn(std::min(range.lowest, 0.0));
  if (is_partial && (self == nullptr || range.highest > self->range().highest)) {
    learn(range.highest);
  }
}

bool MaskValues::is_known(double value) const {
  return std::ranges::any_of(values_, [&](double mask) { return is_near_mask(value, mask); });
}

bool MaskValues::carries_mask(const ObservedOp& op, const Operand& output, double extreme) {
  const bool is_fill = fills_part(op.base_name()) || fills_all(op.base_name());
  if (is_fill && is_known(extreme)) return true;
  bool is_trained = false;
  for (const Operand& input : op.inputs()) {
    is_trained = is_trained || input.tensor.requires_grad();
    const ValueRange& range = input.range();
    const double own = extreme < 0 ? range.lowest : range.highest;
    if (!is_near_mask(extreme, own)) continue;
    if (own < 0 && !is_known(own) && !input.is_written && is_additive_mask(input)) learn(own);
    if (is_known(own)) return true;
  }
  // As in (1 - mask) * -5e4.
  if (extreme > 0 || is_trained || op.base_name() != "mul" || !is_additive_mask(output))
    return false;
  learn(extreme);
  return true;
}

double MaskValues::largest_beside_masks(const ObservedOp& op, const Operand& output) {
  const ValueRange& range = output.range();
  if (range.largest() < least_mask_size) return range.largest();
  learn_from_fill(op, range);
  const double limit = largest_value_of(output.tensor.scalar_type());
  // A mask of finfo.min is at the limit on purpose, and stays near it once scores are added.
  masks_with_lowest_ = masks_with_lowest_ || range.lowest == -limit;
  const auto own_size = [&](double extreme) {
    const bool is_mask =
        (masks_with_lowest_ && extreme < -limit / 2) ||
        (std::abs(extreme) > std::max(least_mask_size, limit / masks_matter_within) &&
         carries_mask(op, output, extreme));
    return is_mask ? 0 : std::abs(extreme);
  };
  return std::max(own_size(range.lowest), own_size(range.highest));
}

}  // namespace amp_regress
