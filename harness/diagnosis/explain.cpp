#include "harness/diagnosis/explain.h"

#include <chrono>

#include "harness/diagnosis/fix_search.h"
#include "harness/io/input_error.h"

namespace amp_regress {

Explanation explain(const Subject& subject, const ExplainOptions& options) {
  if (subject.steps < 1) throw InputError(subject.id + " has no step left to explain");
  const auto seconds = [start = std::chrono::steady_clock::now()] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  Trials trials(subject, options);
  options.on_progress("watching every op");
  const Evidence evidence = gather_evidence(trials);
  Explanation explanation{.id = subject.id,
                          .gpu = subject.settings.gpu.name,
                          .emulated = subject.settings.gpu.emulated(),
                          .outcome = evidence.outcome,
                          .steps = static_cast<int>(evidence.trace.steps.size()),
                          .headroom = evidence.headroom,
                          .unemulated_ops = evidence.trace.unemulated_ops,
                          .seconds_to_locate = seconds()};

  const Diagnosis diagnosis = diagnose(evidence, trials);
  explanation.first_fault = diagnosis.fault;
  explanation.cause = diagnosis.cause;
  explanation.reason = diagnosis.reason;
  if (diagnosis.fault) options.on_progress("first fault at " + describe(diagnosis.fault->site));
  if (diagnosis.cause != Cause::none && diagnosis.cause != Cause::scaler_backing_off &&
      options.search_for_fixes) {
    explanation.searched_for_fixes = true;
    search_for_fixes(evidence, diagnosis, trials, explanation);
  }
  explanation.seconds = seconds();
  return explanation;
}

}  // namespace amp_regress
