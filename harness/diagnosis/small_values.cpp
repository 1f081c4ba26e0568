#include "harness/diagnosis/small_values.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>

#include "harness/device/tensor_elements.h"

namespace amp_regress {
namespace {

// Softmax leaves many tiny gradients whose loss is harmless, so this goes by magnitude, not count.
constexpr double harmful_flush = 0.1;
constexpr double harmful_update_loss = 0.5;

double sum_of(const at::Tensor& tensor) { return tensor.sum(at::kDouble).item<double>(); }

double nonzeros_in(const at::Tensor& tensor) { return tensor.count_nonzero().item<double>(); }

}  // namespace

// Steps 0, 4, 16, 64 and 256, and then every 256th.
void SmallValues::begin_step(int step) {
  const auto number = static_cast<unsigned>(step);
  is_sampled_ = step % 256 == 0 ||
                (step > 1 && std::has_single_bit(number) && std::countr_zero(number) % 2 == 0);
}

void SmallValues::note(const ObservedOp& op, const SiteTracker& sites, double loss_scale) {
  const auto is_nonfinite = [](const Operand& output) { return output.range().nonfinite() > 0; };
  if (!is_sampled_ || op.inputs().empty() || std::ranges::any_of(op.outputs(), is_nonfinite))
    return;
  if (sites.phase() == Phase::backward) note_gradients(op, sites, loss_scale);
  if (sites.phase() == Phase::update) note_update(op, sites);
}

void SmallValues::note_gradients(const ObservedOp& op, const SiteTracker& sites,
                                 double loss_scale) {
  std::vector<at::Tensor> exact;
  for (std::size_t i = 0; i < op.outputs().size(); ++i) {
    const Operand& output = op.outputs()[i];
    if (output.tensor.scalar_type() != at::kHalf) continue;
    const double kept = nonzeros_in(output.tensor);
    gradients_ += kept;
    if (kept == static_cast<double>(output.tensor.numel())) continue;

    if (exact.empty()) exact = op.outputs_in(at::kFloat);
    if (exact.empty()) return;
    const at::Tensor sizes = exact[i].abs();
    const at::Tensor lost = sizes.masked_fill(output.tensor != 0, 0);
    const double flushed = nonzeros_in(lost);
    gradients_ += flushed;
    flushed_ += flushed;
    if (flush_ || !(sum_of(lost) > harmful_flush * sum_of(sizes))) continue;
    flush_ = op.fault(sites.site(op), FaultKind::flushed_to_zero, output);
    flush_->reference = lost.max().item<double>();
    flush_->share = flushed / (flushed + kept);
    flush_->loss_scale = loss_scale;
  }
}

void SmallValues::note_update(const ObservedOp& op, const SiteTracker& sites) {
  std::vector<at::Tensor> exact;
  for (std::size_t i = 0; i < op.outputs().size(); ++i) {
    const Operand& output = op.outputs()[i];
    const at::Tensor& weight = output.tensor;
    if (!is_low_precision(weight.scalar_type()) || !weight.requires_grad()) continue;
    const auto input = std::ranges::find_if(op.inputs(), [&](const Operand& operand) {
      return operand.is_written && operand.tensor.is_same(weight);
    });
    if (input == op.inputs().end()) continue;

    if (exact.empty()) exact = op.outputs_in(at::kFloat);
    if (exact.empty()) return;
    const at::Tensor change = (exact[i] - input->earlier).abs();
    const at::Tensor lost = change.masked_fill(weight != input->earlier, 0);
    const auto largest = lost.max().item<double>();
    const double share = nonzeros_in(lost) / nonzeros_in(change);
    if (!(share > harmful_update_loss)) continue;
    if (lost_update_) {  // Weight decay is lost first, but the gradient's step matters more.
      const Site& known = lost_update_->site;
      const bool is_repeat = known.op == op.name() && known.step < sites.step();
      if (is_repeat || lost_update_->reference >= largest) continue;
    }
    lost_update_ = op.fault(sites.site(op, &output), FaultKind::update_lost, output);
    lost_update_->reference = largest;
    lost_update_->share = share;
  }
}

std::optional<double> SmallValues::underflow_share() const {
  if (gradients_ == 0) return std::nullopt;
  return flushed_ / gradients_;
}

}  // namespace amp_regress
