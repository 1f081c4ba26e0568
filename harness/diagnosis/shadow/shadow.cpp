#include "harness/diagnosis/shadow/shadow.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <bit>
#include <functional>

#include "harness/diagnosis/shadow/shadow_run.h"
#include "harness/dispatch/op_hook.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

// Steps beyond the schedule: to test a suspect, or while a scaler skips.
constexpr int most_extra_steps = 12;
constexpr int most_outputs = 1024;  // Of one model.

// Steps 0, 1, 4, 16 and 64, and then every 256th.
bool has_shadow_by_schedule(int count) {
  const auto number = static_cast<unsigned>(count);
  return count % 256 == 0 || (std::has_single_bit(number) && std::countr_zero(number) % 2 == 0);
}

void keep_only_constants(Twins& twins) {
  twins.keep_if([](const Twin& twin) {
    return twin.is_constant && twin.flat[0].defined() &&
           twin.flat[0].numel() <= (twin.is_from_setup ? largest_table : largest_lasting_twin);
  });
}

}  // namespace

Shadow::Shadow(const SiteTracker& sites, Readings& readings)
    : run_(std::make_unique<Run>(sites, readings)) {}

Shadow::~Shadow() = default;

void Shadow::note_start(const ObservedOp& op, const OpCall& call) {
  Run& run = *run_;
  run.running_.reset();
  run.note_line(op);
  const bool may_write = op.schema().is_mutable() || op.is_collective();
  const bool may_load = !run.sites_.is_in_module() && op.name() == "aten::_to_copy";
  const bool is_wanted = run.follows_ops()
                             ? !op.is_view() || run.sites_.phase() == Phase::backward
                             : may_load || (may_write && !op.is_view() && !run.twins_.empty());
  if (!is_wanted) return;
  WideOp& wide = run.running_.emplace(op, call);
  for (const at::Tensor& result : wide.results()) {
    if (result.defined()) run.twins_.note_write(result);
  }
  if (!run.follows_ops() || op.is_view()) return;
  run.guarded(op.name(), [&] {
    if (!wide.inputs().empty()) run.make_way_on(wide.inputs()[0]);
    const bool updates = run.sites_.phase() == Phase::update && !run.sites_.is_in_module();
    const bool may_follow = run.follower_.reads_twin(wide) || (run.starts_error(wide) && !updates);
    if (run.follows_ops() && wide.written() > 0 && may_follow) wide.keep_inputs();
  });
}

void Shadow::note(const ObservedOp& op, const OpCall& call, double loss_scale) {
  Run& run = *run_;
  run.trains_ = run.trains_ || run.sites_.phase() == Phase::backward;
  if (!run.running_) return;
  const auto release = c10::make_scope_exit([&] { run.running_.reset(); });
  run.guarded(op.name(), [&] {
    WideOp& wide = *run.running_;
    wide.finish(call);
    if (run.is_on_) return run.note(op, wide, loss_scale);
    if (op.is_view() || run.follows_load(op, wide)) return;
    run.follows_ops() ? run.follow(op, wide) : run.forget_written(wide);
  });
}

void Shadow::note_module_call(const std::string& path, bool is_outermost) {
  if (is_outermost && torch::autograd::get_current_node() == nullptr) run_->note_pass(path);
  if (run_->is_on_) run_->places_.note_module_call(path);
}

bool Shadow::wants_outputs() const {
  return run_->is_on_ && !run_->sites_.is_in_module() &&
         (!run_->trains_ || !at::GradMode::is_enabled());
}

void Shadow::note_names() { run_->step_.names.reset(); }

void Shadow::note_outputs(const std::vector<at::Tensor>& outputs) {
  Run& run = *run_;
  if (!wants_outputs()) return;
  const PlainOps plain;
  run.guarded("the model's output", [&] {
    for (int number = 0; number < most_outputs && number < std::ssize(outputs); ++number) {
      if (run.twins_.find(outputs[number]) == nullptr) continue;
      run.gauges_.measure_output(outputs[number], run.new_code_.pass() * most_outputs + number);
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
  run.ledger_.end_step(run.stage(), run.step_.is_partial);
  run.gauges_.end_step();
  run.depth_.end_step();
  run.carried_state_.end_step(run.is_on_ && !run.trains_, run.twins_, run.places_);
  // Each training step starts from the real weights and state, so that its error is its own. Until
  // then a step is one forward pass, whose results the next may use: a cache, or a reference's
  // scores.
  if (run.trains_) keep_only_constants(run.twins_);
  run.is_first_step_ = run.is_first_step_ && run.is_setting_up_;
  run.is_setting_up_ = run.is_setting_up_ && !run.trains_;
  run.updates_to_follow_ = std::max(0, run.updates_to_follow_ - 1);
  run.step_ = {};
}

void Shadow::begin_step(int count, const std::vector<Finding>& patterns) {
  Run& run = *run_;
  run.ledger_.choose_suspects(patterns);
  const bool has_no_figure =
      run.trains_ && run.coarsest_ && !run.ledger_.error_of(Subject::gradients);
  run.is_on_ = std::exchange(run.includes_next_step_, false) || run.is_always_on_ ||
               run.carried_state_.is_drifting() || has_shadow_by_schedule(count);
  if (!run.is_on_ && (run.ledger_.has_untested_suspect() || has_no_figure) &&
      run.extra_steps_ < most_extra_steps) {
    run.is_on_ = true;
    ++run.extra_steps_;
  }
  if (!run.is_on_) {
    keep_only_constants(run.twins_);
    return run.ledger_.dismiss_suspects();
  }
  const PlainOps plain;
  // What was rounded in an earlier step is exact wherever the line that rounded it is.
  run.twins_.keep_if([&](Twin& twin) {
    twin.at_first = at::Tensor();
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
  if (!run.trains_ || !measured.gradient_error) {
    measured.output_error = run.is_setting_up_ ? ledger.largest_error_of(Subject::bare_results)
                                               : ledger.error_of(Subject::outputs);
  }
  measured.is_ordinary =
      measured.gradient_error.value_or(measured.output_error.value_or(0)) <=
      (is_fp8(format) ? thresholds::ordinary_error_in_fp8 : thresholds::ordinary_error);
  for (const auto& [path, number] : run.module_numbers_) {
    const auto error = ledger.error_of(Subject::module_gradients, number);
    // A gradient that is 0 in fp32 has no relative error.
    if (error && *error * thresholds::same_in_fp32 < 1) measured.modules.push_back({path, *error});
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
