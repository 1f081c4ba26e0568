#include "harness/diagnosis/shadow/shadow.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <ranges>

#include "harness/diagnosis/shadow/depth_profile.h"
#include "harness/diagnosis/shadow/follower.h"
#include "harness/diagnosis/shadow/gauges.h"
#include "harness/dispatch/op_hook.h"
#include "harness/trace/shadow_thresholds.h"

namespace amp_regress {
namespace {

// In values. Tables, biases and small buffers keep the twin from before their cast. Rounding the
// weights once is ordinary, and they are not held twice.
constexpr std::int64_t largest_lasting_twin = 1 << 16;
// Of the frozen tensors that one step writes, as when it merges an adapter.
constexpr std::int64_t most_frozen_values = 1 << 22;
// Steps beyond the schedule: to test a suspect, or while a scaler skips.
constexpr int most_extra_steps = 12;
// The twins make way once this share of a GPU's memory is in use.
constexpr double fullest_gpu = 0.75;

// Steps 0, 1, 4, 16 and 64, and then every 256th.
bool has_shadow_by_schedule(int count) {
  const auto number = static_cast<unsigned>(count);
  return count % 256 == 0 || (std::has_single_bit(number) && std::countr_zero(number) % 2 == 0);
}

bool is_matrix(const at::Tensor& tensor) {
  return std::ranges::count_if(tensor.sizes(), [](std::int64_t size) { return size > 1; }) > 1;
}

bool sets_up_weights(const WideOp& op) {
  const at::Tensor& result = op.results()[0];
  if (!result.defined()) return false;
  const bool is_parameter =
      result.requires_grad() || std::ranges::any_of(op.inputs(), &at::Tensor::requires_grad);
  return result.numel() > largest_lasting_twin || (is_parameter && is_matrix(result));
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

class Shadow::Run {
 public:
  Run(const SiteTracker& sites, Readings& readings)
      : sites_(sites), places_(sites), meter_(readings) {}

 private:
  friend Shadow;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void note(const ObservedOp& observed, WideOp& op, double loss_scale);
  void follow(const ObservedOp& observed, WideOp& op);
  bool takes_gradient(const WideOp& op, double loss_scale);
  void leave_backward_pass();
  void follow_update(const ObservedOp& observed, WideOp& op);
  void follow_frozen_write(const ObservedOp& observed, WideOp& op);
  void forget_written(const WideOp& op);
  void gauge(const ObservedOp& observed, WideOp& op);
  void follow_pass(const ObservedOp& observed, WideOp& op);
  [[nodiscard]] bool casts_weight(const WideOp& op);
  [[nodiscard]] bool takes_result(const WideOp& op) const;
  const NamedMemory* name_of(const at::Tensor& tensor);
  void make_way_on(const at::Tensor& tensor);
  void give_up();
  void guarded(const std::string& op, const std::function<void()>& work);
  [[nodiscard]] Ledger ledger_so_far() const;

  const SiteTracker& sites_;
  CodePlaces places_;
  Ledger ledger_{places_};
  Twins twins_;
  Meter meter_;
  Follower follower_{places_, ledger_, twins_, meter_};
  Gauges gauges_{ledger_, twins_, meter_};
  DepthProfile depth_;
  std::optional<WideOp> running_;

  bool is_on_ = true;
  bool is_always_on_ = false;
  bool is_setting_up_ = true;  ///< Until the first forward pass.
  bool trains_ = false;
  bool includes_next_step_ = false;
  int extra_steps_ = 0;
  std::optional<Format> coarsest_;
  std::map<std::string, int> module_numbers_;
  std::map<std::string, std::int64_t> lost_;  ///< By op, the calls that lost their twins.
  bool hid_dropout_ = false;
  bool ran_out_of_memory_ = false;

  struct Step {
    bool is_complete = true;
    bool has_rounded = false;
    std::int64_t frozen_values = 0;
    std::optional<std::unordered_map<const void*, NamedMemory>> names;
    std::vector<WeakTensor> parameters;  ///< Those that have got a gradient.
    std::size_t parameters_left = 0;     ///< Of them, at the end of the latest backward pass.
    const void* storing_for = nullptr;
    std::optional<double> gpu_bytes;
  } step_;
};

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
  is_on_ = step_.is_complete = false;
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
    step_.is_complete = false;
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

// An optimiser's own roundings are the business of lost_updates. Only what comes from the forward
// pass is followed here, as far as a gradient that it changes.
void Shadow::Run::follow_update(const ObservedOp& observed, WideOp& op) {
  if (op.written() == 0) return follower_.follow(op, observed, /*may_borrow=*/false);
  const at::Tensor& target = op.results()[0];
  const bool is_gradient = std::ranges::any_of(step_.parameters, [&](const WeakTensor& weak) {
    const at::Tensor parameter(weak.lock());
    return parameter.defined() && can_have_twin(parameter.grad()) && can_have_twin(target) &&
           parameter.grad().is_alias_of(target);
  });
  if (is_gradient) {
    follower_.follow(op, observed, /*may_borrow=*/false);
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
  follower_.follow(op, observed, /*may_borrow=*/false);
  Twin* const twin = twins_.find(tensor);
  if (twin == nullptr) return;
  twin->at_first = at_first.defined() ? at_first : op.real_input(tensor);
  if (at_first.defined()) gauges_.measure_drift(tensor, at_first.view(tensor.sizes()));
}

bool Shadow::Run::casts_weight(const WideOp& op) {
  if (is_setting_up_ || op.traits().treatment != Treatment::cast || op.inputs().size() != 1 ||
      op.written() > 0) {
    return false;
  }
  const at::Tensor& input = op.inputs()[0];
  return name_of(input) != nullptr || (input.requires_grad() && input.is_leaf());
}

// As `.float()` or `.cpu()` does after the model, in a run that does not train.
bool Shadow::Run::takes_result(const WideOp& op) const {
  return !trains_ && !is_setting_up_ && !sites_.is_in_module() &&
         op.traits().treatment == Treatment::cast && op.inputs().size() == 1 &&
         op.inputs()[0].element_size() == 2 && !op.inputs()[0].requires_grad();
}

// For an op that reads a twin.
void Shadow::Run::gauge(const ObservedOp& observed, WideOp& op) {
  const Treatment treatment = op.traits().treatment;
  const auto place = [&] { return places_.place_of(observed, op.traits().role); };
  const bool is_forward = sites_.phase() == Phase::forward;
  if (is_forward && treatment == Treatment::ranking) {
    gauges_.measure_choices(op, place(), sites_.is_in_module());
  }
  const bool compares =
      is_forward && treatment == Treatment::decision && !op.results().at(0).is_floating_point();
  const bool tests_suspects = (treatment == Treatment::decision || op.traits().name == "relu") &&
                              sites_.phase() != Phase::update && ledger_.has_suspects();
  if (compares || tests_suspects) gauges_.measure_decisions(op, place());
  if (is_forward && takes_result(op)) gauges_.measure_result(op.inputs()[0], place());
}

void Shadow::Run::follow(const ObservedOp& observed, WideOp& op) {
  const Treatment treatment = op.traits().treatment;
  const bool reads_twin = follower_.reads_twin(op);
  if (sites_.phase() == Phase::forward) gauges_.note_use(op, observed);
  if (reads_twin) gauge(observed, op);
  if (treatment == Treatment::fresh || treatment == Treatment::decision ||
      std::ranges::none_of(op.results(), can_have_twin)) {
    return forget_written(op);
  }
  const bool is_update = sites_.phase() == Phase::update;
  if (is_setting_up_ && sets_up_weights(op)) return forget_written(op);
  const bool has_twin = reads_twin || (op.rounding() && !is_update);
  if (!has_twin || leaves_gpu(op) || !op.has_its_inputs()) return forget_written(op);
  if (returns_its_input(op)) return;
  if (treatment == Treatment::unknown) {
    if (!is_update && reads_twin) {
      ++lost_[observed.name()];
      step_.is_complete = false;
    }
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
  const bool may_borrow = casts_weight(op);
  follower_.follow(op, observed, may_borrow);
  Twin* const twin = twins_.find(op.results()[0]);
  if (twin == nullptr) return;
  if (sites_.phase() == Phase::forward && sites_.is_in_module() && !may_borrow) {
    depth_.note(sites_.module(), twin->blame);
  }
  // A checkpoint is loaded in place.
  if (is_setting_up_) twin->is_constant = true;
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
  so_far.end_step(trains_, /*complete=*/false);
  return so_far;
}

Shadow::Shadow(const SiteTracker& sites, Readings& readings)
    : run_(std::make_unique<Run>(sites, readings)) {}

Shadow::~Shadow() = default;

void Shadow::note_start(const ObservedOp& op, const OpCall& call) {
  Run& run = *run_;
  run.running_.reset();
  const bool may_write = op.schema().is_mutable() || op.is_collective();
  const bool is_wanted = run.is_on_ ? !op.is_view() || run.sites_.phase() == Phase::backward
                                    : may_write && !op.is_view() && !run.twins_.empty();
  if (!is_wanted) return;
  WideOp& wide = run.running_.emplace(op, call);
  for (const at::Tensor& result : wide.results()) {
    if (result.defined()) run.twins_.note_write(result);
  }
  if (!run.is_on_ || op.is_view()) return;
  run.guarded(op.name(), [&] {
    if (!wide.inputs().empty()) run.make_way_on(wide.inputs()[0]);
    const bool updates = run.sites_.phase() == Phase::update && !run.sites_.is_in_module();
    const bool may_follow = run.follower_.reads_twin(wide) || (wide.rounding() && !updates);
    if (run.is_on_ && wide.written() > 0 && may_follow) wide.keep_inputs();
  });
}

void Shadow::note(const ObservedOp& op, const OpCall& call, double loss_scale) {
  Run& run = *run_;
  run.trains_ = run.trains_ || run.sites_.phase() == Phase::backward;
  if (!run.running_) return;
  const auto release = c10::make_scope_exit([&] { run.running_.reset(); });
  run.guarded(op.name(), [&] {
    if (!run.is_on_) return run.forget_written(*run.running_);
    run.running_->finish(call);
    run.note(op, *run.running_, loss_scale);
  });
}

void Shadow::note_module_call(const std::string& path) {
  if (run_->is_on_) run_->places_.note_module_call(path);
}

bool Shadow::wants_outputs() const {
  return run_->is_on_ && !run_->trains_ && !run_->sites_.is_in_module();
}

void Shadow::note_names() { run_->step_.names.reset(); }

void Shadow::note_outputs(const std::vector<at::Tensor>& outputs) {
  Run& run = *run_;
  if (!wants_outputs()) return;
  const PlainOps plain;
  run.guarded("the model's output", [&] {
    for (int number = 0; number < std::ssize(outputs); ++number) {
      if (run.twins_.find(outputs[number]) == nullptr) continue;
      run.gauges_.measure_output(outputs[number], number);
    }
  });
}

at::Tensor Shadow::twin_of(const at::Tensor& real) const {
  return run_->twins_.version_of(real, 0);
}

void Shadow::follow_every_step() { run_->is_always_on_ = true; }

void Shadow::include_next_step() { run_->includes_next_step_ = true; }

void Shadow::settle() { run_->meter_.settle(); }

void Shadow::end_step() {
  Run& run = *run_;
  run.running_.reset();
  run.ledger_.end_step(run.trains_, run.step_.is_complete);
  run.gauges_.end_step();
  run.depth_.end_step();
  // Each step starts from the real weights and state, so that its error is its own.
  run.twins_.keep_if([&](const Twin& twin) {
    return twin.is_constant && twin.flat[0].defined() &&
           twin.flat[0].numel() <= largest_lasting_twin;
  });
  run.is_setting_up_ = run.is_setting_up_ && !run.trains_;
  run.step_ = {};
}

void Shadow::begin_step(int count, const std::vector<Finding>& patterns) {
  Run& run = *run_;
  run.ledger_.choose_suspects(patterns);
  const bool has_no_figure =
      run.trains_ && run.coarsest_ && !run.ledger_.error_of(Subject::gradients);
  run.is_on_ = std::exchange(run.includes_next_step_, false) || run.is_always_on_ ||
               has_shadow_by_schedule(count);
  if (!run.is_on_ && (run.ledger_.has_untested_suspect() || has_no_figure) &&
      run.extra_steps_ < most_extra_steps) {
    run.is_on_ = true;
    ++run.extra_steps_;
  }
  if (!run.is_on_) return run.ledger_.dismiss_suspects();
  const PlainOps plain;
  // What was rounded in an earlier step is exact wherever the line that rounded it is.
  run.twins_.keep_if([&](Twin& twin) {
    for (std::size_t version = 1; version < version_count; ++version) {
      const bool is_exact = twin.blame && !twin.blame->shares.empty() &&
                            run.ledger_.is_exact_in(version, twin.blame->shares[0].origin);
      twin.flat.at(version) = is_exact ? twin.flat[0].alias() : at::Tensor();
    }
    return true;
  });
}

std::vector<Finding> Shadow::with_measurements(std::vector<Finding> patterns) const {
  return run_->ledger_so_far().with_measurements(std::move(patterns));
}

Measured Shadow::measured() const {
  const Run& run = *run_;
  const Ledger ledger = run.ledger_so_far();
  const Format format = run.coarsest_.value_or(Format::fp32);
  Measured measured{.gradient_error = ledger.error_of(Subject::gradients),
                    .format = std::string(amp_regress::name_of(format)),
                    .worst_rounding = ledger.worst_rounding()};
  if (!run.trains_) measured.output_error = ledger.error_of(Subject::outputs);
  measured.is_ordinary =
      measured.gradient_error.value_or(measured.output_error.value_or(0)) <=
      (is_fp8(format) ? thresholds::ordinary_error_in_fp8 : thresholds::ordinary_error);
  for (const auto& [path, number] : run.module_numbers_) {
    if (const auto error = ledger.error_of(Subject::module_gradients, number)) {
      measured.modules.push_back({path, *error});
    }
  }
  std::ranges::stable_sort(measured.modules, std::greater{}, &ModuleError::gradient_error);

  measured.outputs = run.depth_.outputs(run.sites_);

  std::vector<std::string> lost;
  lost.reserve(run.lost_.size());
  for (const auto& [op, calls] : run.lost_) {
    lost.push_back(fmt::format("{} ({} call{})", op, calls, calls == 1 ? "" : "s"));
  }
  if (!lost.empty()) {
    measured.gaps.push_back(
        fmt::format("the rounding errors that pass through {}, which could not be run in fp32",
                    fmt::join(lost, ", ")));
  }
  if (run.hid_dropout_) {
    measured.gaps.emplace_back(
        "the rounding inside fused attention with dropout, whose mask cannot be drawn again");
  }
  if (run.ran_out_of_memory_) {
    measured.gaps.emplace_back(
        "the rounding errors of steps for whose fp32 shadow the GPU had no room; a smaller batch "
        "leaves some");
  }
  return measured;
}

}  // namespace amp_regress
