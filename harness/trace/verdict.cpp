#include "harness/trace/verdict.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "harness/io/input_error.h"
#include "harness/trace/comparison.h"

namespace amp_regress {
namespace {

// A real GPU has kernels that add in no fixed order, so two runs of one cell can differ. Where
// their steps do not, their final state may not either.
constexpr double real_gpu_resume_bound = 0.01;

Match compare_tolerantly(Verdict& verdict, const Trace& trace, const Golden& golden) {
  if (const auto difference = first_difference(trace, golden.trace, golden.tolerance)) {
    verdict.fail(describe(*difference, "golden"));
    return Match::mismatch;
  }
  const std::vector<int> chaotic = chaotic_steps(golden.trace, golden.tolerance);
  if (!chaotic.empty()) {
    verdict.notes.push_back(fmt::format(
        "too chaotic to compare numbers at {} of {} steps, from step {}; there it is held to its "
        "outcome and events",
        chaotic.size(), golden.trace.steps.size(), chaotic.front()));
  }
  return Match::within_tolerance;
}

std::string note_on_revision(int revision, Match match, const GoldenOptions& options) {
  const std::string revisions =
      fmt::format("the golden has numerics revision {} and this release emulates revision {}",
                  revision, options.latest_revision);
  const std::string step = revision < options.latest_revision
                               ? "accept it anew: " + options.accept_command
                               : "upgrade amp_regress";
  if (match != Match::mismatch) {
    return fmt::format("compared within tolerance, because {}; to compare bit for bit again, {}",
                       revisions, step);
  }
  return fmt::format("{}{}, so the emulator itself may have made the difference; {}", revisions,
                     revision == first_numerics_revision
                         ? ", which draws other random numbers, such as dropout masks"
                         : "",
                     step);
}

Match compare(Verdict& verdict, const Trace& trace, const Golden& golden,
              const GoldenOptions& options) {
  const auto settings = changes_between(golden.trace.settings, trace.settings);
  if (!settings.empty()) {
    verdict.fail(fmt::format("the golden is stale, made from other settings: {}",
                             fmt::join(settings, ", ")));
    return Match::mismatch;
  }
  const auto difference = first_difference(trace, golden.trace);
  if (!difference) return Match::exact;

  const auto changes = changes_between(golden.trace.environment, trace.environment);
  const int revision = golden.trace.numerics_revision;
  const bool has_other_numerics = verdict.emulated && revision != options.latest_revision;
  Match match = Match::mismatch;
  if (changes.empty() && golden.repeats_exactly && !options.always_tolerant &&
      !has_other_numerics) {
    verdict.fail(describe(*difference, "golden"));
  } else {
    match = compare_tolerantly(verdict, trace, golden);
  }
  if (match == Match::mismatch) {
    verdict.fail(changes.empty() ? "the environment is the same as the golden's"
                                 : fmt::format("the environment changed since the golden: {}",
                                               fmt::join(changes, ", ")));
  }
  if (has_other_numerics) {
    (match == Match::mismatch ? verdict.reasons : verdict.notes)
        .push_back(note_on_revision(revision, match, options));
  }
  return match;
}

}  // namespace

std::string_view name_of(Status status) {
  return std::array{"pass", "fail", "skip"}.at(static_cast<std::size_t>(status));
}

std::string_view name_of(Match match) {
  return std::array{"exact", "within_tolerance", "mismatch", "missing"}.at(
      static_cast<std::size_t>(match));
}

void Verdict::fail(std::string reason) {
  status = Status::fail;
  reasons.push_back(std::move(reason));
}

std::string evidence_for(Outcome outcome, const Trace& trace, const Trace* control,
                         Divergence divergence, int first_step) {
  if (trace.error) return *trace.error;
  if (const auto step = first_bad_loss_step(trace)) {
    return fmt::format("at step {}", first_step + *step);
  }
  if (const auto step = first_bad_grad_step(trace)) {
    return fmt::format("from step {}", first_step + *step);
  }
  if (outcome == Outcome::stalled || control == nullptr) {
    return fmt::format("{} of {} steps skipped", skipped_steps(trace), trace.steps.size());
  }
  return fmt::format("final {} {:.4g}, control {:.4g}", measure_name(trace), final_measure(trace),
                     reference_measure(trace, *control, divergence));
}

void judge_outcome(Verdict& verdict, const Trace& trace, const Trace* control,
                   Divergence divergence) {
  const Outcome outcome = outcome_of(trace, control, divergence);
  verdict.outcome = outcome;
  if (outcome == Outcome::healthy && control == nullptr) {
    return verdict.fail("its control, fp32/none/off, broke down, so divergence cannot be judged");
  }
  if (!verdict.expected || outcome == *verdict.expected) return;
  verdict.fail(fmt::format("{}expected {}, got {} ({})",
                           outcome == Outcome::healthy ? "the failure did not reproduce: " : "",
                           name_of(*verdict.expected), name_of(outcome),
                           evidence_for(outcome, trace, control, divergence, verdict.first_step)));
}

void judge_golden(Verdict& verdict, const Trace& trace, const std::filesystem::path& file,
                  const GoldenOptions& options) {
  std::optional<Golden> golden;
  try {
    golden = load_golden(file);
  } catch (const InputError& error) {
    verdict.golden = Match::mismatch;
    verdict.bad_input = error.what();
    verdict.fail(error.what());
    return;
  }
  if (!golden) {
    verdict.golden = Match::missing;
    if (verdict.emulated) verdict.fail(fmt::format("no golden: {} is missing", file.string()));
    return;
  }
  verdict.golden_trace = golden->trace;
  verdict.golden = compare(verdict, trace, *golden, options);
  if (golden->altered) {
    verdict.golden = Match::mismatch;
    verdict.fail(fmt::format("{}: altered since accept wrote it: it does not match its checksum",
                             file.string()));
  }
}

void judge_resume(Verdict& verdict, const Trace& trace, const Trace& resumed, int step) {
  const auto difference = first_difference(resumed, trace);
  if (!difference) {
    verdict.resume = Match::exact;
  } else if (!verdict.emulated && digest_of(resumed) != digest_of(trace) &&
             !first_difference(resumed, trace, uniform_tolerance(trace, real_gpu_resume_bound))) {
    verdict.resume = Match::within_tolerance;
  } else {
    verdict.resume = Match::mismatch;
    verdict.fail(fmt::format("resumed from a checkpoint at step {}, {}", step,
                             describe(*difference, "the uninterrupted run")));
  }
}

}  // namespace amp_regress
