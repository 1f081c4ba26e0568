// Which changes are tried for which cause, from the cheapest on.
#include "harness/diagnosis/fixes/fix_search.h"

#include <algorithm>
#include <iterator>

#include "harness/diagnosis/fixes/attempts.h"
#include "harness/diagnosis/fixes/verification.h"

namespace amp_regress {
namespace {

bool is_among(Cause cause, std::initializer_list<Cause> causes) {
  return std::ranges::count(causes, cause) != 0;
}

// Mending one costs nothing, and precision has no part in it.
bool is_loop_mistake(Cause cause) {
  using enum Cause;
  return is_among(
      cause, {scaled_twice, changed_while_scaled, unscaled_twice, fp16_parameters,
              advanced_on_skipped_step, scaler_state_lost, scaler_misused, gradients_not_cleared});
}

class FixSearch {
 public:
  FixSearch(const Evidence& evidence, const Diagnosis& diagnosis, Trials& trials,
            const OnFix& on_fix)
      : evidence_(evidence),
        diagnosis_(diagnosis),
        trials_(trials),
        loop_(trials.loop()),
        cause_(diagnosis.cause),
        attempts_(evidence, cause_, trials, on_fix) {
    if (!evidence.nonfinite && !evidence.findings.empty() && evidence.findings[0].cause == cause_) {
      finding_ = evidence.findings.data();
      problem_ = wish_to_mend(*finding_);
    } else if (diagnosis.fault) {
      problem_ = wish_to_mend(*diagnosis.fault);
    } else if (cause_ == Cause::exception) {
      problem_ = {.problem = "error"};
    }
    if (problem_) attempts_.set_site(problem_->site);
  }

  FixesTried run() {
    using enum Cause;
    if (evidence_.outcome == Outcome::healthy) trials_.watch_for_faults();
    // Without lines, as in C++, two uses of one op look alike. There the loss tells a cure if it
    // can.
    const bool loss_tells = evidence_.outcome == Outcome::diverged && !trials_.loop().propose;
    if (finding_ != nullptr && !loss_tells) trials_.watch_for_findings(evidence_.findings);
    if (lies_in_fp8(cause_)) {
      cure_fp8();
    } else if (is_among(cause_,
                        {nonfinite_input, nonfinite_state, fails_in_fp32_too, compiled_code})) {
      attempts_.try_remedies();
    } else {
      finding_ != nullptr && !diagnosis_.fault ? cure_finding(*finding_) : cure_failure();
    }
    FixesTried tried = attempts_.tried();
    tried.stopped_early = stopped_early_;
    if (!loop_.propose) return tried;
    const auto is_typed_cure = [](const Fix& fix) {
      return !fix.is_intercepted && fix.remaining.empty() && fix.kind != "fp32";
    };
    if (loop_.run_whole && std::ranges::any_of(tried.fixes, is_typed_cure)) {
      std::erase_if(tried.fixes, [](const Fix& fix) { return fix.is_intercepted; });
    }
    rank_fixes(tried.fixes, loop_.settings.precision);
    return tried;
  }

 private:
  // A cell is watched only where its failure needs that, so what its fixes leave is not known.
  [[nodiscard]] bool is_open() const {
    return loop_.propose ? !attempts_.has_whole_cure() : attempts_.tried().fixes.empty();
  }

  // Whether to go on after a cure, so that the user has a choice.
  bool has_time() {
    const bool stops = loop_.propose && !is_open() && are_trials_costly(evidence_);
    stopped_early_ = stopped_early_ || stops;
    return !stops;
  }

  // The user's own line is the better place for a change, and a library's module the only one.
  void widen(const std::optional<Fault>& fault, bool offers_both) {
    const bool is_theirs = problem_ && !path_in_packages(problem_->site.code.source).empty();
    if (problem_) is_theirs ? attempts_.try_library_setting() : attempts_.try_fp32_lines(*problem_);
    const bool has_module =
        fault ? !fault->site.path().empty() || finding_ == nullptr : cause_ != Cause::exception;
    if (has_module && (is_open() || (offers_both && !loop_.run_whole && has_time()))) {
      attempts_.try_fp32_modules(fault);
    }
    if (is_theirs && is_open()) attempts_.try_fp32_lines(*problem_);
    if (is_theirs && (loop_.run_whole || has_time())) attempts_.try_library_lines(*problem_);
  }

  // Where the finding is all that is wrong, the first cure ends the search: each try is a watched
  // run.
  void cure_finding(const Finding& finding) {
    const bool is_in_arithmetic = finding.kind != FindingKind::lost_gradients && !finding.fault &&
                                  !is_loop_mistake(cause_) && cause_ != Cause::autocast_cache;
    const bool is_in_weights =
        loop_.has_16_bit_weights && finding.kind == FindingKind::lost_updates;
    if (cause_ == Cause::scale_too_low) attempts_.try_dynamic_scaler();
    // The remedies widen all weights or all state, where one line may do.
    const bool lines_come_first = loop_.propose && is_in_arithmetic && !is_in_weights;
    if (is_open() && !lines_come_first) attempts_.try_remedies();
    if (is_open() && is_in_arithmetic) widen(Fault{.site = finding.site}, false);
    if (is_open() && lines_come_first) attempts_.try_remedies();
    if (is_open()) attempts_.try_other_format();
    if (is_open()) attempts_.try_fp32();
  }

  void cure_failure() {
    using enum Cause;
    const auto& fault = diagnosis_.fault;
    const bool is_mistake = is_loop_mistake(cause_);
    const bool is_in_update = loop_.propose && fault && fault->site.phase == Phase::update;
    const bool remedies_come_first =
        is_mistake || is_in_update ||
        is_among(cause_, {overflow_hidden, poisoned_buffers, updates_rounded_away});
    const bool is_about_scale = is_among(cause_, {scale_too_high, scale_too_low, overflow_hidden});
    if (remedies_come_first) attempts_.try_remedies();
    // No loss scale reaches the forward pass.
    const bool is_forward =
        evidence_.nonfinite && evidence_.nonfinite->site.phase == Phase::forward;
    const bool is_wanted = is_open() || !loop_.run_whole;
    if (!loop_.propose || is_mistake || (!is_forward && is_wanted)) attempts_.try_dynamic_scaler();
    if (is_about_scale && has_time()) attempts_.try_fixed_scales();
    if (cause_ == lost_precision) attempts_.try_bf16_modules(fault);
    if (!is_mistake && !loop_.propose && (cause_ != exception || fault)) {
      attempts_.try_fp32_modules(fault);
    } else if (!is_mistake && loop_.propose && is_open()) {
      widen(fault, true);
    }
    if (!remedies_come_first && has_time()) attempts_.try_remedies();
    // For a command, the other format is often just a flag, and so worth one more run.
    if (loop_.run_whole || has_time()) attempts_.try_other_format();
    if (!is_mistake && has_time()) attempts_.try_other_gpu();
    if (is_open() || (loop_.settings.precision == Precision::tf32 && has_time())) {
      attempts_.try_fp32();
    }
  }

  // A cure leaves no finding with this cause: saturating a cast may only turn its NaNs into
  // clipping.
  void cure_fp8() {
    std::vector<Finding> findings{{.cause = cause_}};
    std::ranges::copy_if(evidence_.findings, std::back_inserter(findings),
                         [&](const Finding& finding) { return finding.cause != cause_; });
    trials_.watch_for_findings(findings);
    attempts_.try_remedies();
    attempts_.try_bf16_modules(diagnosis_.fault);
    if (attempts_.tried().fixes.empty()) attempts_.try_other_format();
    if (attempts_.tried().fixes.empty()) attempts_.try_fp32();
  }

  const Evidence& evidence_;
  const Diagnosis& diagnosis_;
  Trials& trials_;
  const TrainingLoop& loop_;
  Cause cause_;
  Attempts attempts_;
  const Finding* finding_ = nullptr;  ///< The first, if the cause is its own.
  std::optional<Wish> problem_;
  bool stopped_early_ = false;
};

}  // namespace

FixesTried search_for_fixes(const Evidence& evidence, const Diagnosis& diagnosis, Trials& trials,
                            const OnFix& on_fix) {
  return FixSearch(evidence, diagnosis, trials, on_fix).run();
}

}  // namespace amp_regress
