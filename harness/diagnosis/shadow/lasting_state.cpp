// How a Shadow treats what outlives a step: stored buffers and data, frozen tensors, and an
// optimiser's state.
#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "harness/diagnosis/shadow/shadow_run.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// Of the frozen tensors that one step writes, as when it merges an adapter, and of the state that
// one op of an optimiser writes.
constexpr std::int64_t most_frozen_values = 1 << 22;

// A batch may have been rounded unseen, by `torch.tensor` or in a DataLoader's worker.
bool is_table_of_examples(const at::Tensor& tensor) {
  return tensor.dim() == 2 && !tensor.requires_grad() &&
         tensor.storage().nbytes() <= 2 * largest_table;
}

}  // namespace

// A model is often cast before the watch begins. Two runs that are compared keep to real values.
void Shadow::Run::note_unseen_roundings(const ObservedOp& observed, const WideOp& op) {
  if (sites_.phase() != Phase::forward || op.written() > 0 || is_always_on_) return;
  const Role role = op.traits().role;
  for (const at::Tensor& input : op.inputs()) {
    if (!is_low_precision(input.scalar_type()) || twins_.find(input) != nullptr) continue;
    const NamedMemory* const name = name_of(input);
    if (name != nullptr && name->is_buffer && role != Role::batch_norm &&
        input.storage().nbytes() <= 2 * largest_lasting_twin) {
      follower_.assume_one_rounding(input, observed, role);
    }
    // Later steps may start from a state that a network has computed, and which is no data.
    const bool only_moves = role == Role::copy && op.results()[0].dtype() == input.dtype();
    if (name == nullptr && is_first_step_ && !only_moves && is_table_of_examples(input) &&
        !std::exchange(step_.measured_data[input], true)) {
      gauges_.measure_features(input, follower_.assume_one_rounding(input, observed, role),
                               /*is_assumed=*/true);
      twins_.forget(input);
    }
  }
}

void Shadow::Run::follow_frozen_write(const ObservedOp& observed, WideOp& op) {
  const at::Tensor& tensor = op.results()[0];
  const Twin* const known = twins_.find(tensor);
  const at::Tensor at_first = known == nullptr ? at::Tensor() : known->at_first;
  if (!at_first.defined()) {
    twins_.forget(tensor);
    step_.frozen_values += tensor.numel();
    if (step_.frozen_values > most_frozen_values) return;
  }
  follower_.follow(op, observed);
  Twin* const twin = twins_.find(tensor);
  if (twin == nullptr) return;
  twin->at_first = at_first.defined() ? at_first : op.real_input(tensor);
  if (at_first.defined()) gauges_.measure_drift(tensor, at_first.view(tensor.sizes()));
}

// A checkpoint may be loaded after any step, and `load_state_dict` casts an optimiser's state to
// its parameters' dtype. So a line's first casts to fp16 get twins, even in a step without a
// shadow.
bool Shadow::Run::follows_load(const ObservedOp& observed, WideOp& op) {
  constexpr int steps_after_a_load = 3;
  if (!trains_ || sites_.phase() == Phase::backward || !op.is_cast_to_new_tensor() ||
      op.leaves_gpu() || op.inputs()[0].numel() > largest_lasting_twin ||
      op.inputs()[0].requires_grad() || ran_out_of_memory_) {
    return false;
  }
  const bool is_first = op.rounding() == Format::fp16 &&
                        places_[places_.place_of(observed, Role::copy)].site.step == sites_.step();
  if (is_first) updates_to_follow_ = steps_after_a_load;
  if (!is_first && (updates_to_follow_ == 0 || !follower_.reads_twin(op))) return false;
  follower_.follow(op, observed);
  return true;
}

// Only fp16 turns small values to zero.
bool Shadow::Run::writes_loaded_state(const WideOp& op) {
  std::int64_t values = 0;
  bool is_loaded = false;
  for (const at::Tensor& target : op.results()) {
    if (!can_have_twin(target)) return false;
    const NamedMemory* const name = name_of(target);
    if (target.requires_grad() || (name != nullptr && name->is_trained)) return false;
    const Twin* const twin = twins_.find(target);
    values += target.numel();
    is_loaded = is_loaded || (twin != nullptr && twin->rounds_to_fp16 && !twin->follows_product);
  }
  return is_loaded && values <= most_frozen_values;
}

// An optimiser's own roundings are the business of lost_updates. Only what comes from the forward
// pass is followed here, as far as a gradient that it changes, and a state that was cast.
void Shadow::Run::follow_update(const ObservedOp& observed, WideOp& op) {
  if (op.written() == 0 || writes_loaded_state(op)) {
    follower_.follow(op, observed);
    return;
  }
  const at::Tensor& target = op.results()[0];
  const bool is_gradient = std::ranges::any_of(step_.parameters, [&](const WeakTensor& weak) {
    const at::Tensor parameter(weak.lock());
    return parameter.defined() && can_have_twin(parameter.grad()) && can_have_twin(target) &&
           parameter.grad().is_alias_of(target);
  });
  if (is_gradient) {
    follower_.follow(op, observed);
    for (const at::Tensor& result : op.results()) {
      if (twins_.find(result) != nullptr) gauges_.measure_changed_gradient(result);
    }
  }
  forget_written(op);
}

}  // namespace amp_regress
