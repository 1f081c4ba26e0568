#include "harness/diagnosis/causes/compiled_code.h"

#include <algorithm>

namespace amp_regress {

Diagnosis with_compiler_blamed(Diagnosis diagnosis, const Evidence& evidence, Trials& trials) {
  const TrainingLoop& loop = trials.loop();
  // Only a loop that has compiled code offers this remedy.
  const auto remedy = std::ranges::find_if(
      loop.remedies, [](const Remedy& each) { return each.name == "keep_casts"; });
  if (remedy == loop.remedies.end() || diagnosis.cause == Cause::none ||
      diagnosis.cause == Cause::scaler_backing_off) {
    return diagnosis;
  }
  if (evidence.outcome == Outcome::healthy) trials.watch_for_faults();
  const bool shows_as_finding = !evidence.nonfinite && !evidence.findings.empty() &&
                                evidence.findings[0].cause == diagnosis.cause;
  if (shows_as_finding) trials.watch_for_findings(evidence.findings);
  Settings as_eager = loop.settings;
  as_eager.remedy = remedy->name;
  if (!trials.cures(as_eager)) return diagnosis;

  diagnosis.cause = Cause::compiled_code;
  diagnosis.reason =
      "Only the compiled code fails: torch.compile fuses these ops, computes them in fp32 and "
      "drops "
      "the roundings between them. With those roundings kept, the run is healthy.";
  diagnosis.is_first_finding = false;
  return diagnosis;
}

}  // namespace amp_regress
