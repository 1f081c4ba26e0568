#include "harness/diagnosis/shadow/meter.h"

#include <ATen/ATen.h>

#include <utility>

#include "harness/diagnosis/observed/masks.h"

namespace amp_regress {
namespace {

at::Tensor as_floats(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor.to(at::kFloat);
}

// As in scan_gap.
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

}  // namespace

const Gap* Meter::gap(const at::Tensor& values, const at::Tensor& exact, Masks masks) {
  at::Tensor ours = as_floats(values);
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
  const auto count = static_cast<std::size_t>(ours.numel());
  gap.roots = scan_gap({ours.const_data_ptr<float>(), count},
                       {theirs.const_data_ptr<float>(), count}, masks);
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
