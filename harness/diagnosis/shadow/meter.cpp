#include "harness/diagnosis/shadow/meter.h"

#include <ATen/ATen.h>

#include <cmath>
#include <utility>

#include "harness/arithmetic/scans.h"
#include "harness/diagnosis/observed/masks.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

at::Tensor as_floats(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor.to(at::kFloat);
}

at::Tensor beside_masks(const at::Tensor& errors, const at::Tensor& exact) {
  const at::Tensor is_finite = errors.isfinite();
  const at::Tensor is_usual = is_finite & (exact > -least_mask_size);
  return at::where(is_usual.any(), is_usual, is_finite);
}

at::Tensor roots_on_device(const at::Tensor& values, const at::Tensor& exact, Masks masks) {
  const auto norm = [](const at::Tensor& tensor) {
    return at::linalg_vector_norm(tensor, 2, std::nullopt, /*keepdim=*/false, at::kDouble);
  };
  const at::Tensor errors = values - exact;
  if (masks == Masks::count) {
    return at::stack({norm(errors), norm(exact)}) / std::sqrt(exact.numel());
  }
  const at::Tensor counts = beside_masks(errors, exact);
  return at::stack({norm(errors.where(counts, 0)), norm(exact.where(counts, 0))}) /
         counts.sum().clamp_min(1).sqrt();
}

std::array<float, 2> roots_of(const std::array<double, 2>& squares, double count) {
  if (count == 0) return {};
  return {static_cast<float>(std::sqrt(squares[0] / count)),
          static_cast<float>(std::sqrt(squares[1] / count))};
}

// The same, for two tensors whose values lie in the same order.
std::array<float, 2> roots_on_cpu(const at::Tensor& values, const at::Tensor& exact, Masks masks) {
  const auto* const theirs = exact.const_data_ptr<float>();
  const auto all = gap_squares(elements_of(values), theirs, values.numel());
  const bool has_no_mask = all[1] < least_mask_size * least_mask_size && std::isfinite(all[0]);
  if (masks == Masks::count || has_no_mask) {
    return roots_of(all, static_cast<double>(values.numel()));
  }
  const at::Tensor wide = values.to(at::kFloat);
  const auto* const ours = wide.const_data_ptr<float>();
  std::array<std::array<double, 2>, 2> squares{};
  std::array<double, 2> counts{};
  for (std::int64_t i = 0, count = values.numel(); i < count; ++i) {
    const double error = ours[i] - theirs[i];
    if (!std::isfinite(error)) continue;
    const std::size_t part = is_masked(theirs[i]) ? 1 : 0;
    squares[part][0] += error * error;
    squares[part][1] += static_cast<double>(theirs[i]) * theirs[i];
    ++counts[part];
  }
  return counts[0] > 0 ? roots_of(squares[0], counts[0]) : roots_of(squares[1], counts[1]);
}

}  // namespace

const Gap* Meter::gap(const at::Tensor& values, const at::Tensor& exact, Masks masks) {
  at::Tensor ours = values.scalar_type() == at::kBFloat16 ? values : as_floats(values);
  at::Tensor theirs = as_floats(exact);
  Gap& gap = gaps_.emplace_back();
  if (readings_.defers(ours)) {
    readings_.read_later(roots_on_device(ours, theirs, masks), gap.roots);
    is_waiting_ = true;
    return &gap;
  }
  TORCH_CHECK(ours.sizes() == theirs.sizes() && theirs.is_cpu(), "a twin has another shape");
  if (ours.strides() != theirs.strides() || !ours.is_non_overlapping_and_dense()) {
    ours = ours.contiguous();
    theirs = theirs.contiguous();
  }
  gap.roots = roots_on_cpu(ours, theirs, masks);
  return &gap;
}

const Gap* Meter::gap_in_variation(const at::Tensor& values, const at::Tensor& exact,
                                   std::int64_t axis) {
  const at::Tensor counts = beside_masks(values - exact, exact);
  const at::Tensor length = counts.sum(axis, /*keepdim=*/true).clamp_min(1);
  const auto variation_of = [&](const at::Tensor& tensor) {
    const at::Tensor kept = tensor.where(counts, 0);
    return (kept - kept.sum(axis, /*keepdim=*/true) / length).mul_(counts);
  };
  return gap(variation_of(values), variation_of(exact), Masks::count);
}

const Gap* Meter::share_of(const at::Tensor& flags) {
  const at::Tensor ones = at::ones(flags.sizes(), flags.options().dtype(at::kFloat));
  return gap(ones + flags, ones, Masks::count);
}

void Meter::then(std::function<void()> callback) {
  if (is_waiting_) return callbacks_.push_back(std::move(callback));
  callback();
  gaps_.clear();
}

void Meter::settle() {
  for (const auto& callback : std::exchange(callbacks_, {})) callback();
  gaps_.clear();
  is_waiting_ = false;
}

}  // namespace amp_regress
