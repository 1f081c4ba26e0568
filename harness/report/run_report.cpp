#include "harness/report/run_report.h"

#include <algorithm>
#include <array>
#include <ctime>

namespace amp_regress {

std::string_view name_of(Problem::Kind kind) {
  return std::array{"unreadable",    "mixed_seeds",    "conflict",
                    "missing_shard", "missing_device", "interrupted"}
      .at(static_cast<std::size_t>(kind));
}

std::string_view name_of(CellChange::Kind kind) {
  return std::array{"newly_failing", "fixed", "outcome", "not_run", "added", "numbers"}.at(
      static_cast<std::size_t>(kind));
}

std::string current_time() {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  gmtime_r(&now, &utc);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", &utc)};
}

std::optional<TraceSummary> summary_of(const RunReport& report, const Verdict& cell) {
  if (const auto& trace = cell.trace) {
    return TraceSummary{.digest = digest_of(*trace),
                        .steps = static_cast<int>(trace->steps.size()),
                        .skipped_steps = skipped_steps(*trace),
                        .first_bad_grad_step = first_bad_grad_step(*trace),
                        .first_bad_loss_step = first_bad_loss_step(*trace),
                        .unemulated_ops = trace->unemulated_ops};
  }
  const auto stored = report.stored_summaries.find(cell.name.id());
  if (stored == report.stored_summaries.end()) return std::nullopt;
  return stored->second;
}

bool was_cut_off(const Verdict& cell) {
  return cell.status == Status::skip && cell.reasons.size() == 1 &&
         cell.reasons[0] == interrupted_reason;
}

std::vector<Problem> problems_of(const RunReport& report) {
  std::vector<Problem> problems = report.problems;
  constexpr auto kind = Problem::Kind::interrupted;
  if (report.interrupted && std::ranges::count(problems, kind, &Problem::kind) == 0) {
    problems.push_back({.kind = kind, .message = "the run was interrupted before it finished"});
  }
  return problems;
}

bool has_passed(const RunReport& report) {
  return problems_of(report).empty() &&
         std::ranges::count(report.cells, Status::fail, &Verdict::status) == 0;
}

}  // namespace amp_regress
