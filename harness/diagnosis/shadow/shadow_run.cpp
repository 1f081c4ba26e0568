#include "harness/diagnosis/shadow/shadow_run.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <ranges>

#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// Of the frozen tensors that one step writes, as when it merges an adapter, and of the state that
// one op of an optimiser writes.
constexpr std::int64_t most_frozen_values = 1 << 22;
// The twins make way once this share of a GPU's memory is in use.
constexpr double fullest_gpu = 0.75;

bool is_matrix(const at::Tensor& tensor) {
  return std::ranges::count_if(tensor.sizes(), [](std::int64_t size) { return size > 1; }) > 1;
}

bool sets_up_weights(const WideOp& op, bool reads_twin) {
  const at::Tensor& result = op.results()[0];
  if (!result.defined()) return false;
  const bool is_weight =
      result.requires_grad() || std::ranges::any_of(op.inputs(), &at::Tensor::requires_grad);
  // Weights are cast, copied or initialised in place. What is computed afresh is a table.
  const bool is_table = op.written() == 0 && op.traits().treatment != Treatment::cast;
  return result.numel() > (is_table || reads_twin ? largest_table : largest_lasting_twin) ||
         (is_weight && is_matrix(result));
}

bool is_cast_to_new_tensor(const WideOp& op) {
  return op.traits().treatment == Treatment::cast && op.inputs().size() == 1 && op.written() == 0;
}

// A copy to the host leaves the computation, and its twin would have to wait for the GPU.
bool leaves_gpu(const WideOp& op) {
  return !op.inputs().empty() && op.inputs().back().is_cuda() && op.results()[0].defined() &&
         op.results()[0].is_cpu();
}

// In inference mode, an op such as dropout or type_as may hand back its input.
bool returns_its_input(const WideOp& op) {
  if (op.written() > 0 || op.results().empty() || !can_have_twin(op.results()[0])) return false;
  return std::ranges::any_of(
      op.inputs(), [&](const at::Tensor& input) { return input.is_alias_of(op.results()[0]); });
}

}  // namespace

const NamedMemory* Shadow::Run::name_of(const at::Tensor& tensor) {
  if (!can_have_twin(tensor)) return nullptr;
  if (!step_.names) step_.names = sites_.named_memory();
  const auto found = step_.names->find(storage_key(tensor));
  return found == step_.names->end() ? nullptr : &found->second;
}

void Shadow::Run::forget_written(const WideOp& op) {
  for (const at::Tensor& result : std::span(op.results()).first(op.written())) {
    if (result.defined()) twins_.forget(result);
  }
}

void Shadow::Run::give_up() {
  twins_.keep_if([](const Twin&) { return false; });
  is_on_ = false;
  ran_out_of_memory_ = true;
}

// The user's run must not be the one that finds the memory gone.
void Shadow::Run::make_way_on(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return;
  c10::DeviceAllocator* const allocator = c10::getDeviceAllocator(c10::kCUDA);
  const auto statistics = allocator->getDeviceStats(tensor.get_device());
  if (!step_.gpu_bytes) {
    step_.gpu_bytes = static_cast<double>(allocator->getMemoryInfo(tensor.get_device()).first) +
                      static_cast<double>(statistics.reserved_bytes[0].current);
  }
  if (static_cast<double>(statistics.allocated_bytes[0].current) > fullest_gpu * *step_.gpu_bytes) {
    give_up();
  }
}

// No failure of the shadow's may reach the user's run.
void Shadow::Run::guarded(const std::string& op, const std::function<void()>& work) {
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    give_up();
  } catch (const std::exception&) {
    ++lost_[op];
    if (!running_) return;
    for (const at::Tensor& result : running_->results()) {
      if (result.defined()) twins_.forget(result);
    }
  }
}

// Each gradient is measured as it arrives, so the optimiser starts from real values, and no twin of
// a whole model's gradients is held.
bool Shadow::Run::takes_gradient(const WideOp& op, double loss_scale) {
  const at::Tensor parameter = sites_.parameter_getting_gradient();
  if (!parameter.defined()) {
    step_.storing_for = nullptr;
    return false;
  }
  // The inputs of a checkpointed block collect gradients too.
  const NamedMemory* const name = name_of(parameter);
  if (name == nullptr && (parameter.dim() > 2 || twins_.find(parameter) != nullptr)) return false;
  forget_written(op);
  if (op.inputs().empty() || op.inputs().back().numel() != parameter.numel() ||
      op.inputs().back().is_alias_of(parameter) || !step_.has_rounded ||
      std::exchange(step_.storing_for, parameter.unsafeGetTensorImpl()) ==
          parameter.unsafeGetTensorImpl()) {
    return true;
  }
  const at::Tensor& gradient = op.inputs().back();
  const std::string path =
      name == nullptr ? "" : sites_.site_of(name->module, Phase::backward).path();
  const int module = module_numbers_.try_emplace(path, module_numbers_.size()).first->second;
  gauges_.measure_gradient(gradient, module, loss_scale);
  step_.parameters.emplace_back(parameter.getIntrusivePtr());
  if (op.traits().name == "detach" && covers_storage(gradient)) twins_.forget(gradient);
  return true;
}

void Shadow::Run::leave_backward_pass() {
  for (const WeakTensor& weak : step_.parameters | std::views::drop(step_.parameters_left)) {
    const at::Tensor parameter(weak.lock());
    if (parameter.defined() && can_have_twin(parameter.grad())) twins_.forget(parameter.grad());
  }
  step_.parameters_left = step_.parameters.size();
}

// A checkpoint may be loaded after any step, and `load_state_dict` casts an optimiser's state to
// its parameters' dtype. So a line's first casts to fp16 get twins, even in a step without a
// shadow.
bool Shadow::Run::follows_load(const ObservedOp& observed, WideOp& op) {
  constexpr int steps_after_a_load = 3;
  if (!trains_ || sites_.phase() == Phase::backward || !is_cast_to_new_tensor(op) ||
      leaves_gpu(op) || op.inputs()[0].numel() > largest_lasting_twin ||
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
  if (op.written() == 0 || writes_loaded_state(op)) return follower_.follow(op, observed);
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

bool Shadow::Run::is_parameter(const at::Tensor& tensor) {
  const NamedMemory* const name = name_of(tensor);
  const Twin* const twin = twins_.find(tensor);
  return tensor.requires_grad() || (name != nullptr && !name->is_buffer) ||
         (twin != nullptr && twin->casts_parameter);
}

WeightUse Shadow::Run::use_of_weights(const WideOp& op) {
  if (op.traits().product == Operation::convolution && op.inputs().size() == 2) {
    const at::Tensor& kernel = op.inputs()[1];
    if (kernel.size(1) == 1 && !is_parameter(kernel)) return WeightUse::filter;
  }
  if (is_setting_up_ || !is_cast_to_new_tensor(op)) return WeightUse::none;
  const at::Tensor& input = op.inputs()[0];
  const bool is_weight = name_of(input) != nullptr || (input.requires_grad() && input.is_leaf());
  return is_weight ? WeightUse::cast : WeightUse::none;
}

// A model is often cast before the watch begins. Two runs that are compared keep to real values.
void Shadow::Run::note_stored_buffers(const ObservedOp& observed, const WideOp& op) {
  if (sites_.phase() != Phase::forward || op.written() > 0 || is_always_on_ ||
      op.traits().role == Role::batch_norm) {
    return;
  }
  for (const at::Tensor& input : op.inputs()) {
    if (!is_low_precision(input.scalar_type()) || twins_.find(input) != nullptr) continue;
    const NamedMemory* const name = name_of(input);
    if (name != nullptr && name->is_buffer &&
        input.storage().nbytes() <= 2 * largest_lasting_twin) {
      follower_.assume_one_rounding(input, observed, op.traits().role);
    }
  }
}

void Shadow::Run::follow(const ObservedOp& observed, WideOp& op) {
  const Treatment treatment = op.traits().treatment;
  note_stored_buffers(observed, op);
  const bool reads_twin = follower_.reads_twin(op);
  if (sites_.phase() == Phase::forward) gauges_.note_use(op, observed);
  if (sites_.phase() == Phase::forward && !reads_twin) probes_.note_exact(op);
  if (reads_twin) probes_.gauge_inputs(observed, op, stage());
  if (treatment == Treatment::fresh || treatment == Treatment::decision ||
      std::ranges::none_of(op.results(), can_have_twin)) {
    return forget_written(op);
  }
  const bool is_update = sites_.phase() == Phase::update;
  if (is_setting_up_ && sets_up_weights(op, reads_twin)) return forget_written(op);
  const bool has_twin = reads_twin || (op.rounding() && !is_update);
  if (!has_twin || leaves_gpu(op) || !op.has_its_inputs()) return forget_written(op);
  if (returns_its_input(op)) return;
  if (treatment == Treatment::unknown) {
    if (!is_update && reads_twin) ++lost_[observed.name()];
    return forget_written(op);
  }
  is_update ? follow_update(observed, op) : follow_pass(observed, op);
}

// For an op of the forward or the backward pass, whose results get twins.
void Shadow::Run::follow_pass(const ObservedOp& observed, WideOp& op) {
  const Treatment treatment = op.traits().treatment;
  const std::optional<Format> format = op.rounding();
  step_.has_rounded = true;
  hid_dropout_ = hid_dropout_ || op.hides_dropout();
  if (format &&
      (!coarsest_ || limits_of(*format).fraction_bits < limits_of(*coarsest_).fraction_bits)) {
    coarsest_ = format;
  }
  const NamedMemory* const target = op.written() > 0 ? name_of(op.results()[0]) : nullptr;
  if (target != nullptr && treatment == Treatment::compute && op.traits().role != Role::inner_sum) {
    const bool is_frozen = !target->is_trained && op.written() == 1 && format &&
                           covers_storage(op.results()[0]) && op.results()[0].is_contiguous();
    if (is_frozen) return follow_frozen_write(observed, op);
    if (op.results()[0].numel() > largest_lasting_twin) return forget_written(op);
  }
  const WeightUse use = use_of_weights(op);
  follower_.follow(op, observed, use);
  Twin* const twin = twins_.find(op.results()[0]);
  if (twin == nullptr) return;
  // A checkpoint is loaded in place.
  twin->is_constant |= is_setting_up_;
  twin->is_from_setup = is_setting_up_;
  twin->casts_parameter = use == WeightUse::cast && is_parameter(op.inputs()[0]);
  if (sites_.phase() != Phase::forward || use == WeightUse::cast) return;
  if (sites_.is_in_module()) depth_.note(sites_.module(), twin->blame);
  probes_.gauge_result(observed, op, stage());
}

void Shadow::Run::note(const ObservedOp& observed, WideOp& op, double loss_scale) {
  if (takes_gradient(op, loss_scale) || observed.is_view()) return;
  if (sites_.phase() != Phase::backward) leave_backward_pass();
  const bool builds_graph =
      at::GradMode::is_enabled() && std::ranges::any_of(op.inputs(), &at::Tensor::requires_grad);
  is_setting_up_ = is_setting_up_ && !builds_graph && !sites_.is_in_module();
  follow(observed, op);
}

Ledger Shadow::Run::ledger_so_far() const {
  Ledger so_far = ledger_;
  so_far.end_step(trains_);
  return so_far;
}

}  // namespace amp_regress
