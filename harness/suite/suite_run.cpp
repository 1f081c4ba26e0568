#include "harness/suite/suite_run.h"

#include <fmt/format.h>

#include <algorithm>

#include "harness/io/files.h"
#include "harness/io/names.h"
#include "harness/report/output_folder.h"
#include "harness/suite/cells.h"
#include "harness/suite/selection.h"

namespace amp_regress {
namespace {

// Each worker on a real GPU holds a CUDA context, and a small card has memory for only a few.
PoolOptions pool_for(const std::vector<Cell>& cells, PoolOptions pool) {
  const bool all_emulated = std::ranges::all_of(cells, &Gpu::emulated, &Cell::gpu);
  if (pool.jobs == 0 && !all_emulated) pool.jobs = 2;
  return pool;
}

void suggest_commands(Verdict& verdict, const Cell& cell, const SuiteOptions& options) {
  const std::string seed = options.seed ? fmt::format(" --seed {}", *options.seed) : "";
  verdict.next_commands.push_back(
      fmt::format("look closer:  amp_regress explain {}{}", cell.name().id(), seed));
  // accept would refuse any other failure.
  const bool only_golden_failed =
      verdict.outcome == verdict.expected && verdict.resume != Match::mismatch;
  if (!verdict.golden || !only_golden_failed) return;
  verdict.next_commands.push_back(
      fmt::format("if intended:  amp_regress accept {}{}", options_selecting(cell),
                  options.golden_folder_is_default
                      ? ""
                      : " --golden " + shell_quoted(options.golden_folder.string())));
}

}  // namespace

Job job_for(const Cell& cell) { return {.cell = cell.name(), .cuda_index = cell.gpu.index}; }

Verdict skipped(const Cell& cell, const std::string& reason) {
  return {.name = cell.name(),
          .emulated = cell.gpu.emulated(),
          .status = Status::skip,
          .reasons = {reason}};
}

Verdict unjudged(const Cell& cell, const JobResult& result) {
  Verdict verdict{.name = cell.name(), .emulated = cell.gpu.emulated(), .trace = result.trace};
  if (!result.failure.empty()) verdict.fail(result.failure);
  if (result.is_bad_input) verdict.bad_input = result.failure;
  if (!verdict.trace) {
    verdict.outcome = Outcome::error;
    return verdict;
  }
  verdict.trace->id = verdict.name.id();
  const std::string note = cell.scenario->note ? cell.scenario->note(*verdict.trace) : "";
  if (!note.empty()) verdict.notes.push_back(note);
  return verdict;
}

SuiteRun::SuiteRun(const std::vector<Cell>& cells, SuiteOptions options)
    : options_(std::move(options)), pool_(pool_for(cells, options_.pool)) {
  for (const Cell& cell : cells) {
    if (!skip_reason(cell).empty()) continue;
    submit(control_of(cell));
    submit(cell);
  }
}

void SuiteRun::submit(const Cell& cell) {
  Job job = job_for(representative_of(cell));
  const std::string id = job.cell.id();
  if (tickets_.contains(id)) return;
  job.seed = options_.seed;
  job.rounding_variant = options_.rounding_variant;
  job.round_trip = is_dynamic(cell.scaler) && !options_.seed;
  if (options_.op_trace_folder)
    job.op_trace_file = op_trace_file(*options_.op_trace_folder, job.cell);
  tickets_[id] = pool_.submit(std::move(job));
}

const JobResult* SuiteRun::result_of(const Cell& cell) {
  return pool_.wait_for(tickets_.at(representative_of(cell).name().id()));
}

std::filesystem::path SuiteRun::golden_file(const Cell& cell) const {
  return options_.golden_folder / representative_of(cell).name().file();
}

std::optional<Verdict> SuiteRun::verdict_without_golden(const Cell& cell) {
  if (const std::string reason = skip_reason(cell); !reason.empty()) return skipped(cell, reason);
  const JobResult* const control = result_of(control_of(cell));
  const JobResult* const result = result_of(cell);
  if (control == nullptr || result == nullptr) return std::nullopt;

  Verdict verdict = unjudged(cell, *result);
  verdict.expected = cell.scenario->expect(cell);
  verdict.control_trace = control->trace;
  verdict.command = "amp_regress " + options_selecting(cell);
  if (options_.seed) verdict.command += fmt::format(" --seed {}", *options_.seed);
  if (!result->trace) return verdict;
  // A control that broke down fails on its own account, and is nothing to measure against.
  const bool has_control =
      control->trace && outcome_of(*control->trace, nullptr) == Outcome::healthy;
  judge_outcome(verdict, *result->trace, has_control ? &*control->trace : nullptr,
                cell.scenario->divergence_bound);
  if (std::string reason = departure_from_report(cell, *result->trace); !reason.empty()) {
    verdict.fail(std::move(reason));
  }
  if (result->resumed) judge_resume(verdict, *result->trace, *result->resumed, result->resumed_at);
  return verdict;
}

std::optional<Verdict> SuiteRun::verdict(const Cell& cell) {
  std::optional<Verdict> verdict = verdict_without_golden(cell);
  if (!verdict) return verdict;
  if (verdict->trace && !options_.seed) {
    judge_golden(*verdict, *verdict->trace, golden_file(cell),
                 options_.always_tolerant || options_.rounding_variant != 0);
  }
  if (verdict->trace && options_.op_trace_folder) {
    const auto recorded = op_trace_file(*options_.op_trace_folder, representative_of(cell).name());
    const auto own = op_trace_file(*options_.op_trace_folder, verdict->name);
    if (own != recorded) write_file(own, read_file(recorded));
    verdict->has_op_trace = true;
  }
  if (verdict->status == Status::fail) suggest_commands(*verdict, cell, options_);
  return verdict;
}

}  // namespace amp_regress
