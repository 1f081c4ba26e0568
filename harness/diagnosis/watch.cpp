#include "harness/diagnosis/watch.h"

#include <c10/util/ScopeExit.h>

#include <cmath>

#include "harness/diagnosis/observations.h"
#include "harness/diagnosis/tensor_facts.h"

namespace amp_regress {

// PyTorch throws for such a number, as in masked_fill(mask, -1e9) in fp16, so the op never ends.
void Watch::Observations::note_start(const OpCall& call) {
  const ObservedOp& op = running_.emplace(call);
  if (op.inputs().empty() || op.inputs()[0].tensor.scalar_type() != at::kHalf) return;
  for (const double number : op.numbers()) {
    if (!std::isfinite(number) || std::abs(number) <= largest_value_of(at::kHalf)) continue;
    sites.note(op);
    unfit_number = op.fault(sites.site(op), FaultKind::mask_overflow, op.inputs()[0]);
    unfit_number->reference = number;
  }
}

void Watch::Observations::note(const OpCall& call) {
  if (!running_) return;
  const auto release = c10::make_scope_exit([&] { running_.reset(); });
  ObservedOp& op = *running_;
  op.finish(call);
  sites.note(op);
  if (ScalerTracker::updates_scale(op)) return end_step();
  scaler.note(op, sites);
  faults.note(op);
  if (op.outputs().empty()) return;
  margins.note(op, sites, scaler);
  small_values.note(op, sites, scaler.scale());
  if (sample != nullptr) sample->note(op, sites);
}

void Watch::Observations::end_step() {
  faults.end_step();
  scaler.end_step();
}

Watch::Watch() : observations_(std::make_unique<Observations>()) {
  Observations* const all = observations_.get();
  all->observer_.emplace([all](const OpCall& call) { all->note(call); },
                         [all](const OpCall& call) { all->note_start(call); });
}

Watch::~Watch() = default;

void Watch::stop() {
  observations_->observer_.reset();
  observations_->running_.reset();
  observations_->end_step();
}

void Watch::enter_module(const std::string& path) { observations_->sites.enter_module(path); }

void Watch::leave_module() { observations_->sites.leave_module(); }

void Watch::name_tensors(const State& state) { observations_->sites.name_tensors(state); }

void Watch::begin_step(int step) {
  Observations& all = *observations_;
  all.end_step();
  all.first_step_ = all.first_step_.value_or(step);
  all.sites.begin_step(step);
  all.small_values.begin_step(step - *all.first_step_);
}

void Watch::set_loss_scale(double scale, bool is_dynamic) {
  observations_->scaler.set_loss_scale(scale, is_dynamic);
}

std::optional<Fault> Watch::first_fault() const { return observations_->faults.first_fault(); }

Headroom Watch::headroom() const {
  return {.closest = observations_->margins.closest(),
          .underflow_share = observations_->small_values.underflow_share(),
          .periods = observations_->margins.periods()};
}

}  // namespace amp_regress
