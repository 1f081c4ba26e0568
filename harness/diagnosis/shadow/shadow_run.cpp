#include "harness/diagnosis/shadow/shadow_run.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <ranges>

#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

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

void Shadow::Run::wake(bool is_partial) {
  constexpr int most_wakings = 32;
  if (is_on_ || ran_out_of_memory_ || ++wakings_ > most_wakings) return;
  is_on_ = true;
  step_.is_partial = is_partial;
  step_.evaluations_left = 2;
  includes_next_step_ = !trains_ || at::GradMode::is_enabled();
}

// One training step may hold a whole evaluation, of which the first batches will do.
void Shadow::Run::note_pass(const std::string& model) {
  const bool has_gradients = at::GradMode::is_enabled();
  if (trains_ && !has_gradients && step_.evaluations_left && --*step_.evaluations_left == 0)
    is_on_ = false;
  if (new_code_.note_pass(model, has_gradients)) wake(/*is_partial=*/trains_);
}

void Shadow::Run::note_line(const ObservedOp& op) {
  const auto is_narrow = [](const Operand& in) {
    return is_low_precision(in.tensor.scalar_type());
  };
  has_seen_bf16_ |= !op.inputs().empty() && op.inputs()[0].tensor.scalar_type() == at::kBFloat16;
  if (sites_.phase() == Phase::forward && !op.is_view() &&
      std::ranges::any_of(op.inputs(), is_narrow) &&
      torch::autograd::get_current_node() == nullptr && new_code_.note_line(sites_.code().source)) {
    wake(/*is_partial=*/true);
  }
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
  if (name == nullptr && (parameter.dim() > 2 || twins_.find(parameter) != nullptr)) {
    if (!op.inputs().empty()) take_other_gradient(op.inputs().back(), loss_scale);
    return false;
  }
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

// Guidance, an attack or a force field differentiates by its input, and may train no parameter.
void Shadow::Run::take_other_gradient(const at::Tensor& tensor, double loss_scale) {
  Twin* const twin = trains_ && step_.parameters.empty() ? twins_.find(tensor) : nullptr;
  if (twin != nullptr && std::exchange(twin->is_new_gradient, false)) {
    gauges_.measure_other_gradient(tensor, loss_scale);
  }
}

void Shadow::Run::leave_backward_pass() {
  for (const WeakTensor& weak : step_.parameters | std::views::drop(step_.parameters_left)) {
    const at::Tensor parameter(weak.lock());
    if (parameter.defined() && can_have_twin(parameter.grad())) twins_.forget(parameter.grad());
  }
  step_.parameters_left = step_.parameters.size();
}

bool Shadow::Run::is_parameter(const at::Tensor& tensor) {
  const NamedMemory* const name = name_of(tensor);
  const Twin* const twin = twins_.find(tensor);
  return tensor.requires_grad() || (name != nullptr && !name->is_buffer) ||
         (twin != nullptr && twin->casts_parameter);
}

WeightUse Shadow::Run::use_of_weights(const WideOp& op) {
  if (op.traits().product && sites_.phase() == Phase::forward && op.inputs().size() == 2) {
    const at::Tensor& kernel = op.inputs()[1];
    const auto is_data = [&](const at::Tensor& input) {
      const Twin* const twin = twins_.find(input);
      return !is_parameter(input) && (twin == nullptr || !twin->follows_product);
    };
    const bool filters = op.traits().product == Operation::convolution && kernel.size(1) == 1 &&
                         !is_parameter(kernel);
    if (filters || std::ranges::all_of(op.inputs(), is_data)) return WeightUse::without;
  }
  if (is_setting_up_ || !op.is_cast_to_new_tensor()) return WeightUse::none;
  const at::Tensor& input = op.inputs()[0];
  const bool is_weight = name_of(input) != nullptr || (input.requires_grad() && input.is_leaf());
  return is_weight ? WeightUse::cast : WeightUse::none;
}

void Shadow::Run::follow(const ObservedOp& observed, WideOp& op) {
  const Treatment treatment = op.traits().treatment;
  note_unseen_roundings(observed, op);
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
  const bool has_twin = reads_twin || (starts_error(op) && !is_update);
  if (!has_twin || op.leaves_gpu() || !op.has_its_inputs()) return forget_written(op);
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
  const auto fineness = [](Format of) {
    return std::pair(limits_of(of).fraction_bits, of == Format::tf32);
  };
  if (format && (!coarsest_ || fineness(*format) < fineness(*coarsest_))) {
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
  const auto inputs = follower_.follow(op, observed, use);
  Twin* const twin = twins_.find(op.results()[0]);
  if (twin == nullptr) return;
  // A checkpoint is loaded in place.
  twin->is_constant |= is_setting_up_;
  twin->is_from_setup = is_setting_up_;
  twin->casts_parameter = use == WeightUse::cast && is_parameter(op.inputs()[0]);
  if (sites_.phase() != Phase::forward || use == WeightUse::cast) return;
  if (sites_.is_in_module()) depth_.note(sites_.module(), twin->blame);
  probes_.gauge_result(observed, op, *inputs, stage());
}

void Shadow::Run::note(const ObservedOp& observed, WideOp& op, double loss_scale) {
  if (sites_.phase() == Phase::backward) gauges_.forget_results();
  if (takes_gradient(op, loss_scale) || observed.is_view()) return;
  if (sites_.phase() != Phase::backward) leave_backward_pass();
  if (torch::autograd::get_current_node() == nullptr) {
    for (const at::Tensor& input : op.inputs()) take_other_gradient(input, loss_scale);
  }
  is_setting_up_ = is_setting_up_ && !op.builds_graph() && !sites_.is_in_module();
  follow(observed, op);
}

Ledger Shadow::Run::ledger_so_far() const {
  Ledger so_far = ledger_;
  so_far.end_step(stage(), step_.is_partial);
  return so_far;
}

}  // namespace amp_regress
