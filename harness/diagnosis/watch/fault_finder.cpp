#include "harness/diagnosis/watch/fault_finder.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/diagnosis/watch/fault_origin.h"

namespace amp_regress {
namespace {

constexpr std::size_t losses_limit = 64;

bool is_overflow(const Fault& fault) {
  return fault.kind == FaultKind::overflow || fault.kind == FaultKind::running_sum;
}

bool is_nonfinite(const Operand& operand) { return operand.range().nonfinite() > 0; }

// A minimum or a maximum is left out: code takes those of masks.
bool reduces_to_loss(const ObservedOp& op, const Operand& output) {
  const std::string_view name = op.base_name();
  return output.tensor.numel() == 1 &&
         (output.range().nans > 0 || name == "sum" || name == "mean" || name == "dot" ||
          has_word(name, "norm") || has_word(name, "entropy") ||
          name.find("loss") != std::string_view::npos);
}

// Batch norm in training writes these, although its schema says that it only reads them.
bool is_updated_statistic(const ObservedOp& op, const Operand& input) {
  return input.name.starts_with("running_") && op.outputs().size() > 1;
}

// A product with a mask of -inf added to it, as attention scores often are.
bool overflows_beside_mask(const ObservedOp& op, const Operand& output) {
  return op.multiply_adds() > 0 && output.range().positive_infinities > 0 &&
         op.inputs()[0].range().positive_infinities == 0;
}

// Such as a precision of 0 / 0, worked out for the log after the last step.
bool is_undefined_metric(const Fault& fault) {
  const bool is_wide = fault.result.dtype == "fp32" || fault.result.dtype == "fp64";
  return fault.kind == FaultKind::undefined && is_wide && fault.result.range.count == 1;
}

bool covers_its_memory(const at::Tensor& tensor) {
  return tensor.nbytes() >= tensor.storage().nbytes();
}

}  // namespace

bool FaultFinder::Origin::is_excusable() const {
  if (follows_scaler) return false;
  return fault.site.phase != Phase::forward && (is_overflow(fault) || is_received);
}

void FaultFinder::Suspects::add(const OriginPointer& origin) {
  if (origin->is_allowed) return;
  OriginPointer& earliest = origin->is_excusable() ? excusable : other;
  if (!origin->was_skipped && (!earliest || origin->number < earliest->number)) earliest = origin;
}

FaultFinder::OriginPointer FaultFinder::new_origin(Fault fault, bool is_mask, bool is_received) {
  fault.loss_scale = scaler_.scale();
  auto origin = std::make_shared<Origin>(Origin{std::move(fault), origins_++, is_mask});
  origin->follows_scaler = scaler_.has_updated();
  origin->is_allowed = allow_.allows(origin->fault.site, name_of(origin->fault.kind));
  if (origin->is_allowed && !is_mask && !first_allowed_) first_allowed_ = origin->fault;
  origin->is_received = is_received;
  if (is_overflow(origin->fault) && sites_.phase() != Phase::backward) suspects_.add(origin);
  return origin;
}

// One rank cannot tell a 16-bit sum that overflowed from an infinity that another rank added to it.
FaultFinder::OriginPointer FaultFinder::received_origin(const ObservedOp& op,
                                                        const Operand& output) {
  const bool is_mask = sites_.phase() == Phase::forward &&
                       output.range().negative_infinities == output.range().nonfinite();
  const bool may_overflow = !is_mask && output.tensor.element_size() == 2 &&
                            output.range().nans == 0 &&
                            op.base_name().find("reduce") != std::string_view::npos;
  const FaultKind kind = may_overflow ? FaultKind::overflow : FaultKind::came_in;
  return new_origin(op.fault(sites_.site(op, &output), kind, output), is_mask, true);
}

// Gloo's reduce-scatter copies from a buffer of its own each time that it is waited for.
bool FaultFinder::repeats_collective(const ObservedOp& op) const {
  if (op.base_name() != "copy" || op.inputs().size() != 1 || op.outputs().size() != 1) return false;
  const auto target = carriers_.find(storage_key(op.outputs()[0].tensor));
  return target != carriers_.end() && target->second.awaits_copy && is_nonfinite(op.inputs()[0]) &&
         !carried_by(op.inputs()[0]);
}

FaultFinder::OriginPointer FaultFinder::carried_by(const Operand& input) const {
  const auto found = carriers_.find(storage_key(input.tensor));
  return found != carriers_.end() && is_nonfinite(input) ? found->second.origin : nullptr;
}

FaultFinder::OriginPointer FaultFinder::carried_by_inputs(const ObservedOp& op) const {
  const auto rank = [](const Origin& origin) {
    return std::tuple(origin.is_mask, origin.is_allowed, origin.was_skipped, origin.number);
  };
  OriginPointer worst;
  for (const Operand& input : op.inputs()) {
    const OriginPointer origin = carried_by(input);
    if (origin && (!worst || rank(*origin) < rank(*worst))) worst = origin;
  }
  return worst;
}

FaultFinder::OriginPointer FaultFinder::origin_of(const ObservedOp& op, const Operand& output,
                                                  OriginPointer inherited) {
  if (inherited && !inherited->is_mask) return inherited;
  for (const Operand& input : op.inputs()) {
    if (!is_nonfinite(input) || carried_by(input) || is_updated_statistic(op, input)) continue;
    const bool is_mask = input.range().negative_infinities == input.range().nonfinite();
    if (!is_mask || !inherited) {
      inherited = new_origin(fault_brought_by(op, input, output, sites_), is_mask);
    }
    if (!is_mask) return inherited;
  }
  if (!inherited && op.is_collective()) return received_origin(op, output);
  if (!inherited && std::ranges::any_of(op.numbers(), [](double x) { return !std::isfinite(x); })) {
    return new_origin(op.fault(sites_.site(op), FaultKind::came_in, output), true);
  }
  if (inherited && output.range().nans == 0 && !overflows_beside_mask(op, output)) return inherited;
  if (inherited && inherited->fault.kind == FaultKind::mask_overflow &&
      !overflows_beside_mask(op, output)) {
    inherited->is_mask = false;
    inherited->fault.showed_at = sites_.site(op);
    return inherited;
  }
  Fault fault = fault_made_by(op, output, sites_);
  const bool is_mask = fault.kind == FaultKind::mask_overflow && sites_.phase() != Phase::backward;
  if (fault.kind == FaultKind::mask_overflow && !is_mask) fault.kind = FaultKind::overflow;
  return new_origin(std::move(fault), is_mask);
}

void FaultFinder::carry(const ObservedOp& op, const Operand& output, const OriginPointer& origin) {
  if (carriers_.size() >= sweep_at_) {
    std::erase_if(carriers_, [](const auto& entry) { return entry.second.memory.expired(); });
    sweep_at_ = 2 * carriers_.size() + 64;
  }
  carriers_.insert_or_assign(
      storage_key(output.tensor),
      Carrier{output.tensor.storage().getWeakStorageImpl(), origin, op.is_collective()});
}

void FaultFinder::follow(const ObservedOp& op, const Operand& output, const OriginPointer& origin) {
  carry(op, output, origin);
  // One use may swallow an infinity while another turns it into NaN.
  if (sites_.phase() == Phase::forward && is_overflow(origin->fault) && output.range().nans > 0) {
    origin->fault.swallowed_by.reset();
  }
  if (sites_.phase() == Phase::forward && reduces_to_loss(op, output)) {
    origin->reached_loss = true;
    origin->is_differentiable =
        origin->is_differentiable ||
        (at::GradMode::is_enabled() && std::ranges::any_of(op.inputs(), [](const Operand& input) {
           return input.tensor.requires_grad();
         }));
    if (losses_.size() < losses_limit && std::ranges::count(losses_, origin) == 0)
      losses_.push_back(origin);
  }
  const bool is_stored = sites_.phase() == Phase::update && output.is_written && !origin->is_mask &&
                         (output.tensor.requires_grad() || !sites_.name_of(output.tensor).empty());
  if (is_stored || sites_.is_storing_gradient()) suspects_.add(origin);
}

void FaultFinder::note_use(const ObservedOp& op, const OriginPointer& origin, bool ends_here) {
  const bool is_gradient = origin->fault.site.phase == Phase::backward;
  const bool left_backward = is_gradient && sites_.phase() == Phase::update;
  if (left_backward || sites_.is_storing_gradient()) suspects_.add(origin);
  const bool swallows = ends_here && !op.only_inspects() &&
                        (is_gradient ? left_backward : sites_.phase() == Phase::forward);
  if (swallows && !origin->fault.swallowed_by) origin->fault.swallowed_by = sites_.site(op);
  const auto is_scalar = [](const Operand& input) { return input.tensor.numel() == 1; };
  if (swallows && std::ranges::all_of(op.inputs(), is_scalar)) origin->reached_loss = false;
}

bool FaultFinder::may_initialise(const ObservedOp& op) const {
  return has_word(op.base_name(), "clamp") && !op.outputs().empty() && !sites_.is_in_module() &&
         !has_trained_ && !saw_backward_ && !op.inputs()[0].tensor.grad_fn();
}

// As in trunc_normal_ on bf16 weights: a draw rounds to -1, erfinv makes it -inf, and the clamp
// leaves a weight of 100 standard deviations. A checkpoint may still replace it before the model
// runs.
void FaultFinder::follow_clamped(const ObservedOp& op) {
  OriginPointer origin;
  for (const Operand& input : op.inputs()) {
    const OriginPointer* const theirs = clamped_.find(input.tensor);
    if (theirs == nullptr) continue;
    origin = *theirs;
    if (sites_.is_in_module() && input.tensor.requires_grad()) suspects_.add(origin);
  }
  if (op.is_view()) return;
  for (const Operand& output : op.outputs()) {
    if (origin && op.inputs().size() == 1 && !sites_.is_in_module()) {
      clamped_[output.tensor] = origin;
    } else if (covers_its_memory(output.tensor)) {
      clamped_.erase(output.tensor);
    }
  }
}

void FaultFinder::note(const ObservedOp& op) {
  if (first_fault_) return;
  if (!clamped_.empty()) follow_clamped(op);
  saw_backward_ = saw_backward_ || sites_.phase() == Phase::backward;
  const auto& outputs = op.outputs();
  const auto bad = std::ranges::find_if(outputs, is_nonfinite);
  if (bad == outputs.end() && carriers_.empty()) return;
  if (op.is_view() && !sites_.is_storing_gradient()) return;
  if (repeats_collective(op)) return;

  const OriginPointer inherited = carried_by_inputs(op);
  if (inherited && !inherited->is_mask) note_use(op, inherited, bad == outputs.end());
  if (inherited && !inherited->is_mask && bad == outputs.end() && may_initialise(op) &&
      inherited->fault.result.dtype.ends_with("16")) {
    clamped_[outputs[0].tensor] = inherited;
  }
  // As in where(spread > 0, spread, nan), when the constant is not selected.
  if (inherited && inherited->is_mask && bad == outputs.end() && op.base_name() == "where") {
    inherited->reached_loss = false;
  }

  const OriginPointer origin = bad == outputs.end() ? nullptr : origin_of(op, *bad, inherited);
  for (const Operand& output : outputs) {
    if (is_nonfinite(output)) {
      follow(op, output, origin);
    } else if (covers_its_memory(output.tensor)) {
      carriers_.erase(storage_key(output.tensor));
    }
  }
}

bool FaultFinder::pass_on(const ObservedOp& op) {
  if (first_fault_ || std::ranges::none_of(op.outputs(), is_nonfinite)) return false;
  if (const OriginPointer origin = carried_by_inputs(op)) {
    for (const Operand& output : op.outputs()) carry(op, output, origin);
  }
  return true;
}

FaultFinder::Suspects FaultFinder::suspects() const {
  Suspects all = suspects_;
  // In training, a number that is not differentiated is a statistic for the log.
  for (const OriginPointer& origin : losses_) {
    const bool is_logged = saw_backward_ || (has_trained_ && is_undefined_metric(origin->fault));
    if (origin->reached_loss && (origin->is_differentiable || !is_logged)) all.add(origin);
  }
  // A value that someone still holds may be a gradient, or without training the model's output.
  for (const auto& [key, carrier] : carriers_) {
    const Fault& fault = carrier.origin->fault;
    if (carrier.memory.expired() || carrier.origin->is_mask || fault.swallowed_by) continue;
    const bool is_log_of_zero =
        fault.result.range.nans + fault.result.range.positive_infinities == 0;
    const bool is_output = fault.site.phase == Phase::forward && fault.site.step == sites_.step() &&
                           !saw_backward_ && !is_log_of_zero &&
                           !(has_trained_ && is_undefined_metric(fault));
    if (is_output || fault.site.phase == Phase::backward) all.add(carrier.origin);
  }
  return all;
}

std::optional<Fault> FaultFinder::first_fault() const {
  if (first_fault_) return first_fault_;
  const auto [excusable, other] = suspects();
  const bool excusable_is_first =
      excusable && !scaler_.excuses_overflow() && (!other || excusable->number < other->number);
  const OriginPointer first = excusable_is_first ? excusable : other;
  if (!first) return std::nullopt;
  Fault fault = first->fault;
  if (first->reached_loss) fault.swallowed_by.reset();
  if (fault.site.phase == Phase::backward) fault.loss_scale = scaler_.scale();
  return fault;
}

void FaultFinder::end_step() {
  first_fault_ = first_fault();
  if (const OriginPointer skipped = suspects().excusable) skipped_overflow_ = skipped->fault;
  suspects_ = {};
  losses_.clear();
  if (saw_backward_) {  // What the forward pass left behind has proved harmless.
    std::erase_if(carriers_, [](const auto& entry) {
      return entry.second.origin->fault.site.phase == Phase::forward &&
             !entry.second.origin->is_mask;
    });
  }
  if (saw_backward_) clamped_.clear();
  has_trained_ = has_trained_ || saw_backward_;
  saw_backward_ = false;
  if (first_fault_) carriers_.clear();
  for (const auto& [key, carrier] : carriers_) {
    carrier.origin->was_skipped = carrier.origin->is_excusable();
  }
}

}  // namespace amp_regress
