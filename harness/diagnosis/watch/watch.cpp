#include "harness/diagnosis/watch/watch.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/diagnosis/watch/observations.h"
#include "harness/dispatch/kernel_body.h"

namespace amp_regress {

// PyTorch throws for such a number, as in masked_fill(mask, -1e9) in fp16, so the op never ends.
void Watch::Observations::note_start(const OpCall& call) {
  const ObservedOp& op = running_.emplace(call, /*may_wait=*/!postponed_);
  if (postponed_) postponed_->measure_inputs(op, sites.is_storing_gradient());
  if (before_op) before_op(op);
  findings.note_start(op, call);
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
  if (ScalerTracker::updates_scale(op)) {
    catch_up();
    scaler.note_scale_update();
    return end_scalers_step();
  }
  if (KernelBody& body = KernelBody::current(); body.is_provisional) {
    body.saw_nonfinite = faults.pass_on(op) || body.saw_nonfinite;
  } else if (postponed_ && postponed_->has_to_wait(op)) {
    postponed_->add(op, sites.moment());
    if (postponed_->is_full()) catch_up();
  } else {
    judge_values(op);
  }
  findings.note(op, call, scaler.scale());
  if (after_op) after_op(op, call);
}

void Watch::Observations::judge_values(const ObservedOp& op) {
  scaler.note(op, sites);
  findings.note_values(op, scaler);
  faults.note(op);
  if (!op.outputs().empty()) margins.note(op, sites, scaler, allow);
}

void Watch::Observations::catch_up() {
  const PlainOps plain;
  readings.read();
  findings.judge_readings();
  if (!postponed_) return;
  const auto forget = c10::make_scope_exit([&] { sites.recall(nullptr); });
  postponed_->release([&](const ObservedOp& op, const Moment& moment) {
    const at::AutoGradMode as_it_was(moment.in_grad_mode);
    sites.recall(&moment);
    judge_values(op);
  });
}

void Watch::Observations::end_scalers_step() {
  faults.end_step();
  scaler.end_step();
}

void Watch::Observations::end_step() {
  catch_up();
  end_scalers_step();
  findings.end_step();
  readings.clear();
}

std::vector<Finding> Watch::Observations::findings_so_far(bool allowed) {
  catch_up();
  std::vector<Finding> all = findings.findings();
  // The shadow cannot measure an infinity, and would blame its harm on the roundings around it.
  if (const std::optional<Fault> fault = faults.first_fault()) {
    std::erase_if(all, [&](const Finding& finding) {
      const bool is_the_shadows =
          finding.kind == FindingKind::rounding_error || finding.kind == FindingKind::cancellation;
      return is_the_shadows && finding.site.step >= fault->site.step;
    });
  }
  std::erase_if(all, [&](const Finding& finding) {
    return allow.allows(finding.site, name_of(finding.kind)) != allowed;
  });
  return merged_by_line(all);
}

Watch::Watch(const WatchOptions& options) : observations_(std::make_unique<Observations>(options)) {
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

void Watch::enter_module(const std::string& path) {
  const bool is_outermost = !observations_->sites.is_in_module();
  observations_->sites.enter_module(path);
  observations_->findings.shadow().note_module_call(path, is_outermost);
}

void Watch::leave_module() { observations_->sites.leave_module(); }

bool Watch::wants_outputs() const { return observations_->findings.shadow().wants_outputs(); }

void Watch::note_outputs(const std::vector<at::Tensor>& outputs) {
  observations_->findings.shadow().note_outputs(outputs);
}

void Watch::name_tensors(const State& state) {
  observations_->sites.name_tensors(state);
  observations_->findings.shadow().note_names();
}

void Watch::begin_step(int step) {
  Observations& all = *observations_;
  all.end_step();
  all.first_step_ = all.first_step_.value_or(step);
  all.sites.begin_step(step);
  all.findings.begin_step(step - *all.first_step_);
}

void Watch::set_loss_scale(double scale, bool is_dynamic) {
  observations_->scaler.set_loss_scale(scale, is_dynamic);
}

void Watch::note_learning_rates(const std::vector<LearningRate>& rates) {
  observations_->findings.note_rates(rates);
}

std::optional<Fault> Watch::first_fault() const {
  observations_->catch_up();
  return observations_->faults.first_fault();
}

std::vector<Finding> Watch::findings() const { return observations_->findings_so_far(false); }

std::vector<Finding> Watch::allowed_findings() const {
  return observations_->findings_so_far(true);
}

Measured Watch::measured() const {
  observations_->catch_up();
  return observations_->findings.measured();
}

Headroom Watch::headroom() const {
  observations_->catch_up();
  return {.closest = observations_->margins.closest(),
          .underflow_share = observations_->findings.underflow().share(),
          .periods = observations_->margins.periods(),
          .by_module = observations_->margins.by_module()};
}

}  // namespace amp_regress
