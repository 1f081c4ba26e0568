#include "harness/diagnosis/explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "harness/diagnosis/causes/compiled_code.h"
#include "harness/diagnosis/causes/torch_messages.h"
#include "harness/diagnosis/fixes/fix_search.h"
#include "harness/diagnosis/fixes/verification.h"
#include "harness/io/input_error.h"

namespace amp_regress {
namespace {

using Instant = std::chrono::steady_clock::time_point;

double seconds_after(Instant start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// A loop may raise at a NaN, but a typo is no reproduction, and nor is a failure on later batches.
void judge_replay(const TrainingLoop& loop, const Evidence& evidence, Explanation& explanation) {
  if (!loop.recorded_failure) return;
  const auto& [failure, steps] = *loop.recorded_failure;
  Trace recorded{.steps = evidence.trace.steps};
  recorded.steps.resize(std::min<std::size_t>(recorded.steps.size(), steps));
  const bool has_failed = evidence.outcome != Outcome::healthy;
  const auto& fault = evidence.nonfinite;
  explanation.reproduced =
      (fault && !fault->swallowed_by && fault->site.step < loop.first_step + steps) ||
      (has_failed && !recorded.steps.empty() &&
       (recorded.steps.back().skipped || outcome_of(recorded, nullptr) != Outcome::healthy));
  if (*explanation.reproduced) return;
  explanation.notes.push_back(fmt::format(
      "the failure did not reproduce: the recording shows {}, and its steps ran without one on "
      "{}.{}",
      failure, explanation.gpu,
      has_failed && !evidence.trace.error ? " This one came on later batches." : ""));
}

void take_over(const Diagnosis& diagnosis, const Evidence& evidence, Explanation& explanation) {
  explanation.first_fault = diagnosis.fault ? diagnosis.fault : evidence.nonfinite;
  explanation.cause = diagnosis.cause;
  explanation.reason = diagnosis.reason;
  explanation.reason_is_finding = diagnosis.is_first_finding;
}

void add_fixes(const Evidence& evidence, const Diagnosis& diagnosis, Trials& trials,
               const ExplainOptions& options, Explanation& explanation) {
  options.on_known(explanation);
  settle_length(evidence, trials);
  explanation.searched_for_fixes = true;
  FixesTried tried = search_for_fixes(evidence, diagnosis, trials, [&](const Fix& fix) {
    explanation.fixes.push_back(fix);
    options.on_known(explanation);
  });
  explanation.fixes = std::move(tried.fixes);
  explanation.upstream = std::move(tried.upstream);
  explanation.tried_in_vain = std::move(tried.in_vain);
  if (tried.stopped_early) {
    explanation.notes.emplace_back(
        "the search ended at its first cure, because each trial of this model takes long.");
  }
  if (explanation.fixes.empty() && needs_no_control(evidence, trials)) {
    trials.control_run();
    take_over(diagnose(evidence, trials), evidence, explanation);
  }
}

Explanation with_reruns(const Evidence& evidence, Trials& trials, const ExplainOptions& options,
                        Instant start) {
  Explanation explanation = without_reruns(trials.loop(), evidence);
  explanation.seconds_to_locate = seconds_after(start);
  options.on_known(explanation);

  const Diagnosis diagnosis = with_compiler_blamed(diagnose(evidence, trials), evidence, trials);
  take_over(diagnosis, evidence, explanation);
  // The reruns can tell that backing off will not help.
  if (diagnosis.cause != Cause::scaler_backing_off) explanation.backing_off_at.reset();
  if (diagnosis.fault) options.on_progress("first fault at " + describe(diagnosis.fault->site));
  const bool is_bug = diagnosis.cause == Cause::exception && trials.control_error();
  if (diagnosis.cause != Cause::none && diagnosis.cause != Cause::scaler_backing_off && !is_bug &&
      options.search_for_fixes) {
    add_fixes(evidence, diagnosis, trials, options, explanation);
  }
  if (const auto& error = trials.control_error(); error && error != evidence.trace.error) {
    explanation.notes.push_back(
        "no loss was compared with fp32's, because the rerun in fp32 threw " + *error);
  }
  if (const Trial* const control = trials.known_control()) {
    explanation.control_steps = control->trace.steps;
  }
  explanation.seconds = seconds_after(start);
  return explanation;
}

}  // namespace

Explanation without_reruns(const TrainingLoop& loop, const Evidence& evidence) {
  Explanation explanation{.id = loop.id,
                          .gpu = loop.settings.gpu.name,
                          .emulated = loop.settings.gpu.emulated(),
                          .precision = loop.settings.precision,
                          .outcome = evidence.outcome,
                          .steps = static_cast<int>(evidence.trace.steps.size()),
                          .is_training = loop.is_training,
                          .first_fault = evidence.nonfinite,
                          .allowed = evidence.allowed,
                          .findings = evidence.findings,
                          .allowed_findings = evidence.allowed_findings,
                          .measure = measure_name(evidence.trace),
                          .losses = evidence.losses,
                          .headroom = evidence.headroom,
                          .measured = evidence.measured,
                          .unemulated_ops = evidence.trace.unemulated_ops,
                          .first_step = loop.first_step,
                          .own_steps = evidence.trace.steps};
  if (const auto& error = evidence.trace.error) {
    explanation.error = {.text = *error};
    if (torch_says::number_does_not_fit.is_in(*error) && evidence.unfit_number) {
      explanation.first_fault = evidence.unfit_number;
    }
  }
  if (is_backing_off(evidence)) {
    explanation.backing_off_at = evidence.trace.steps.back().loss_scale;
  } else if (stalls_by_skipping(evidence)) {
    explanation.first_fault = evidence.skipped_overflow;
  }
  judge_replay(loop, evidence, explanation);
  return explanation;
}

Explanation explain(const TrainingLoop& loop, const ExplainOptions& options,
                    std::optional<Evidence> watched) {
  if (!watched && loop.steps < 1) throw InputError(loop.id + " has no step left to explain");
  const Instant start = std::chrono::steady_clock::now();
  Trials trials(loop, options.on_progress);
  if (!watched) options.on_progress("watching every op");
  return with_reruns(gather_evidence(trials, std::move(watched)), trials, options, start);
}

}  // namespace amp_regress
