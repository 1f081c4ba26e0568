#include "harness/diagnosis/causes/evidence.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>
#include <utility>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/diagnosis/watch/observations.h"
#include "harness/emulation/emulation.h"
#include "harness/io/input_error.h"

namespace amp_regress {
namespace {

constexpr int periods_in_a_run = 10;
// From here on the shadow's steps lie far apart, and damage may grow as training goes on.
constexpr int long_run = 64;

bool is_buffer(const std::string& name, const at::Tensor& tensor) {
  return name.starts_with("model.") && !tensor.requires_grad();
}

double schedule_position(const State& state) {
  const PlainOps plain;
  const auto found = state.find("schedule.position");
  return found == state.end() ? 0 : found->second.item<double>();
}

void inspect_final_state(const State& state, Evidence& evidence) {
  bool parameters_are_finite = true;
  for (const auto& [name, tensor] : state) {
    if (!name.starts_with("model.") || !is_watchable(tensor)) continue;
    const ValueRange range = range_of(tensor);
    if (is_buffer(name, tensor)) {
      const bool is_poisoned = range.nans + range.positive_infinities > 0;
      if (is_poisoned && evidence.poisoned_buffer.empty()) evidence.poisoned_buffer = name;
      continue;
    }
    evidence.parameter_sizes.insert(tensor.numel());
    parameters_are_finite = parameters_are_finite && range.nonfinite() == 0;
    if (tensor.scalar_type() == at::kHalf) evidence.fp16_parameter = name;
  }
  if (!parameters_are_finite) evidence.poisoned_buffer.clear();
}

Evidence watch_whole_run(const TrainingLoop& loop) {
  const std::unique_ptr<Run> run = loop.new_run(loop.settings);
  if (!run) throw InputError(loop.id + " cannot be run with its own settings");
  const State first_state = run->state();
  Watch watch(loop.watch_options);
  watch.begin_step(loop.first_step);
  const std::optional<Fault> nonfinite_state = first_nonfinite_in(first_state, watch);
  Watch::Observations& seen = watch.observations();
  seen.margins.set_period_length((loop.steps + periods_in_a_run - 1) / periods_in_a_run);

  for (int i = 0; i < loop.steps && !has_ended(run->trace()); ++i) {
    const double position = schedule_position(run->state());
    if (i > long_run && i == loop.steps - 1) seen.findings.shadow().include_next_step();
    watch_step(*run, watch, loop.first_step + i, loop.settings.scaler);
    const Trace& trace = run->trace();
    if (!trace.error && trace.steps.back().skipped && schedule_position(run->state()) > position) {
      ++seen.schedule_lead;
    }
  }
  watch.stop();

  Evidence evidence = evidence_from(watch, run->trace(), run->state());
  evidence.nonfinite_state = nonfinite_state;
  return evidence;
}

}  // namespace

bool stalls_by_skipping(const Evidence& evidence) {
  return evidence.outcome == Outcome::stalled && !evidence.nonfinite &&
         4 * skipped_steps(evidence.trace) > std::ssize(evidence.trace.steps);
}

bool is_backing_off(const Evidence& evidence) {
  const std::vector<StepRecord>& steps = evidence.trace.steps;
  return stalls_by_skipping(evidence) && std::ranges::all_of(steps, can_back_off) &&
         (steps.size() == 1 || steps.back().loss_scale < steps.front().loss_scale);
}

std::optional<Fault> first_nonfinite_in(const State& state, const Watch& watch) {
  for (const auto& [name, tensor] : state) {
    const bool is_model = name.starts_with("model.");
    if (!is_watchable(tensor) || !(is_model || name.starts_with("optimizer."))) continue;
    const ValueRange range = range_of(tensor);
    // A buffer may be a mask, or a running minimum that starts at infinity.
    if ((is_buffer(name, tensor) ? range.nans : range.nonfinite()) == 0) continue;
    return Fault{.site = watch.observations().sites.site_of(
                     module_of_state(name), is_model ? Phase::forward : Phase::update),
                 .kind = FaultKind::came_in,
                 .inputs = {facts_of(name, tensor, range)}};
  }
  return std::nullopt;
}

Evidence evidence_from(const Watch& watch, const Trace& trace, const State& state) {
  const Watch::Observations& seen = watch.observations();
  Evidence evidence{.trace = trace, .outcome = outcome_of(trace, nullptr)};
  if (const Emulation* const emulation = Emulation::current()) {
    std::set<std::string> ops = emulation->unemulated_ops();
    ops.insert(evidence.trace.unemulated_ops.begin(), evidence.trace.unemulated_ops.end());
    evidence.trace.unemulated_ops.assign(ops.begin(), ops.end());
  }
  evidence.headroom = watch.headroom();
  evidence.measured = watch.measured();
  evidence.modules = seen.sites.modules();
  evidence.nonfinite = watch.first_fault();
  evidence.unfit_number = seen.unfit_number;
  evidence.skipped_overflow = seen.faults.skipped_overflow();
  evidence.flush = seen.findings.underflow().flush();
  evidence.findings = watch.findings();
  evidence.allowed_findings = watch.allowed_findings();
  evidence.early_change = seen.findings.clipping().first_change();
  evidence.schedule_lead = seen.schedule_lead;
  inspect_final_state(state, evidence);
  evidence.allowed = seen.faults.first_allowed();
  // An op such as argmax may have hidden it in one use, while the model's output kept it.
  if (evidence.nonfinite && first_bad_loss_step(trace) == evidence.nonfinite->site.step) {
    evidence.nonfinite->swallowed_by.reset();
  }
  // No rule makes a non-finite loss harmless.
  if (!evidence.nonfinite && first_bad_step(trace)) {
    evidence.nonfinite = std::exchange(evidence.allowed, std::nullopt);
  }
  return evidence;
}

Evidence gather_evidence(Trials& trials, std::optional<Evidence> watched) {
  const TrainingLoop& loop = trials.loop();
  Evidence evidence = watched ? std::move(*watched) : watch_whole_run(loop);
  if (evidence.outcome == Outcome::healthy) evidence.losses = trials.compare(evidence.trace);
  if (evidence.losses && evidence.losses->has_diverged) evidence.outcome = Outcome::diverged;
  return evidence;
}

}  // namespace amp_regress
