#include "harness/diagnosis/judgement.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "harness/io/printable.h"

namespace amp_regress {
namespace {

// A run has the first of these that applies.
enum class Standing : std::uint8_t {
  raised,
  broke_down,
  hidden_fault,
  finding,
  spike_came_again,
  unseen,
  backing_off,
  healthy,
  nothing_computed,
};

Standing standing_of(const Explanation& run) {
  if (run.error) return Standing::raised;
  // Training that was not seen, or has not begun, only looks as if it had stalled.
  const bool only_looks_stalled =
      run.outcome == Outcome::stalled && (run.unseen || run.backing_off_at || run.steps == 0);
  if (run.outcome != Outcome::healthy && run.outcome != Outcome::error && !only_looks_stalled) {
    return Standing::broke_down;
  }
  if (run.first_fault) return Standing::hidden_fault;
  if (!run.findings.empty()) return Standing::finding;
  if (run.reproduced.value_or(false) && !run.backing_off_at) return Standing::spike_came_again;
  if (run.unseen) return Standing::unseen;
  if (run.backing_off_at) return Standing::backing_off;
  return run.steps == 0 ? Standing::nothing_computed : Standing::healthy;
}

std::string_view breakdown_in_words(const Explanation& run) {
  switch (run.outcome) {
    case Outcome::nonfinite_loss:
      return run.is_training ? "the loss is not finite" : "the model's output is not finite";
    case Outcome::nonfinite_grads:
      return "the gradients are not finite";
    case Outcome::stalled:
      return "training has stalled";
    default:
      return run.measure == "loss" ? "the loss is far from fp32's"
                                   : "the result is far from fp32's";
  }
}

std::string what_was_run(const Explanation& run) {
  // A healthy run's verdict says so itself.
  const bool tells_of_interrupt = run.interrupted && standing_of(run) != Standing::healthy;
  const std::string place =
      fmt::format("on {} {}{}{}", run.emulated ? "an emulated" : "the", run.gpu,
                  run.ranks > 1 ? fmt::format(", {} ranks", run.ranks) : "",
                  tells_of_interrupt ? ", then interrupted" : "");
  if (run.steps == 0) return fmt::format("before its first step ({})", place);
  const char* const one = run.is_training ? "step" : "forward pass";
  const char* const many = run.is_training ? "steps" : "forward passes";
  return fmt::format("({} {} in {} {})", run.steps, run.steps == 1 ? one : many,
                     name_of(run.precision), place);
}

// The least has the most to say.
std::array<int, 4> urgency_of(const Explanation& run) {
  if (const auto& fault = run.first_fault; fault && !(fault->swallowed_by && run.error)) {
    // The rank that made a non-finite value comes ahead of those that it was sent to.
    const Site& site = fault->site;
    const bool was_sent = fault->kind == FaultKind::came_in || site.op.starts_with("c10d") ||
                          site.op.starts_with("_c10d");
    return {-1, site.step, static_cast<int>(site.phase), was_sent ? 1 : 0};
  }
  const Standing standing = standing_of(run);
  if (standing != Standing::healthy) return {static_cast<int>(standing)};
  return {static_cast<int>(standing), run.is_training ? 0 : 1, -run.steps};
}

}  // namespace

Judgement judge(const Explanation& explanation) {
  const Explanation& run = explanation;
  const auto judged = [&](ExitStatus status, std::optional<Outcome> outcome,
                          std::string_view verdict, const std::string& reason = "") {
    const std::string rest = reason.empty() ? ' ' + what_was_run(run) : ": " + reason;
    return Judgement{run.interrupted ? ExitStatus::interrupted : status, outcome,
                     std::string(verdict), printable(std::string(verdict) + rest)};
  };
  const Outcome finite = run.backing_off_at ? Outcome::stalled : Outcome::healthy;
  using enum ExitStatus;
  switch (standing_of(run)) {
    case Standing::raised:
      return judged(failed, Outcome::error,
                    run.is_command ? "the script failed" : "the training code raised an error");
    case Standing::broke_down:
      return judged(failed, run.outcome, breakdown_in_words(run));
    case Standing::hidden_fault:
      return judged(failed, finite, "there is a fault that the loss does not show");
    case Standing::finding:
      return judged(failed, finite, "nothing is NaN, but mixed precision does damage");
    case Standing::spike_came_again:
      return judged(failed, finite, "the recorded spike came again");
    case Standing::unseen:
      return judged(not_judged, std::nullopt, "the training was not seen", run.unseen.value_or(""));
    case Standing::backing_off:
      return judged(not_judged, Outcome::stalled, "there was nothing to check yet",
                    fmt::format("the scaler skipped all {} steps while it backed off to {:g}; run "
                                "more steps",
                                run.steps, run.backing_off_at.value_or(1)));
    case Standing::nothing_computed:
      return judged(not_judged, std::nullopt, "there was nothing to check",
                    "no model and no matrix product was run");
    case Standing::healthy:
      break;
  }
  return judged(healthy, Outcome::healthy,
                run.interrupted ? "interrupted, with no fault so far" : "healthy");
}

std::size_t most_telling(const std::vector<Explanation>& explanations) {
  return static_cast<std::size_t>(std::ranges::min_element(explanations, {}, urgency_of) -
                                  explanations.begin());
}

}  // namespace amp_regress
