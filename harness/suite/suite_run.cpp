#include "harness/suite/suite_run.h"

#include <fmt/format.h>

#include <algorithm>

#include "harness/gpu/nearest_profile.h"
#include "harness/io/files.h"
#include "harness/io/names.h"
#include "harness/io/program_name.h"
#include "harness/report/output_folder.h"
#include "harness/suite/cells.h"
#include "harness/suite/selection.h"
#include "harness/trace/advice.h"

namespace amp_regress {
namespace {

bool broke_down(const JobResult& result) { return !result.trace || result.trace->error; }

Cell on_nearest_profile(Cell cell) {
  cell.gpu = emulated_gpu(nearest_profile(cell.gpu));
  return cell;
}

std::string accept_command(const Cell& cell, const SuiteOptions& options) {
  std::string command = fmt::format("{} accept {}", program_name(), options_selecting(cell));
  if (!options.golden_folder_is_default)
    command += " --golden " + shell_quoted(options.golden_folder.string());
  return command;
}

void suggest_commands(Verdict& verdict, const Cell& cell, const SuiteOptions& options) {
  const std::string seed = options.seed ? fmt::format(" --seed {}", *options.seed) : "";
  verdict.next_commands.push_back(
      {.purpose = "look closer",
       .command = fmt::format("{} explain {}{}", program_name(), cell.name().id(), seed)});
  // accept would refuse any other failure.
  const bool only_golden_failed =
      verdict.outcome == verdict.expected && verdict.resume != Match::mismatch;
  if (!verdict.golden || !only_golden_failed) return;
  verdict.next_commands.push_back(
      {.purpose = "if intended", .command = accept_command(cell, options)});
}

}  // namespace

Job job_for(const Cell& cell) { return {.cell = cell.name(), .cuda_index = cell.gpu.index}; }

SuiteRun::SuiteRun(const std::vector<Cell>& cells, SuiteOptions options)
    : options_(std::move(options)), pool_(options_.pool) {
  for (const Cell& cell : cells) {
    if (!skip_reason(cell).empty()) continue;
    submit(control_of(cell));
    submit(cell);
    if (cell.gpu.emulated() || !cell.scenario->probe) continue;
    Job job = job_for(cell);
    job.probe = true;
    probes_[cell.name().id()] = pool_.submit(std::move(job));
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

SuiteRun::Ticket SuiteRun::ticket_of(const Cell& cell) const {
  return tickets_.at(representative_of(cell).name().id());
}

// A control runs on the card of the first cell that needs it.
Cell SuiteRun::as_it_ran(Cell cell) const {
  cell.gpu.index = pool_.job(ticket_of(cell)).cuda_index;
  return cell;
}

// On the same card, since a fault of that one card is reproducible, and not flaky.
const JobResult* SuiteRun::rerun_of(const Cell& cell) {
  const std::string id = cell.name().id();
  if (!reruns_.contains(id)) {
    Job job = pool_.job(ticket_of(cell));
    job.op_trace_file.clear();
    reruns_[id] = pool_.submit_afresh(std::move(job));
  }
  return pool_.wait_for(reruns_.at(id));
}

// A real GPU's control that ran out of memory once must not take the whole scenario with it.
const JobResult* SuiteRun::control_for(const Cell& cell) {
  const Cell control = control_of(cell);
  const JobResult* const result = pool_.wait_for(ticket_of(control));
  if (result == nullptr || cell.gpu.emulated() || !broke_down(*result)) return result;
  return rerun_of(control);
}

std::filesystem::path SuiteRun::golden_file(const Cell& cell) const {
  return options_.golden_folder / representative_of(cell).name().file();
}

std::optional<Verdict> SuiteRun::verdict_without_golden(const Cell& cell) {
  if (const std::string reason = skip_reason(cell); !reason.empty()) return skipped(cell, reason);
  return judge_run(as_it_ran(cell), pool_.wait_for(ticket_of(cell)));
}

std::optional<Verdict> SuiteRun::judge_run(const Cell& cell, const JobResult* result) {
  const JobResult* const control = control_for(cell);
  if (control == nullptr || result == nullptr) return std::nullopt;

  Verdict verdict = judged(cell, *result, *control);
  verdict.command = program_name() + ' ' + options_selecting(cell);
  if (options_.seed) verdict.command += fmt::format(" --seed {}", *options_.seed);
  return verdict;
}

void SuiteRun::compare_with_golden(Verdict& verdict, const Cell& cell) const {
  if (!verdict.trace || options_.seed) return;
  judge_golden(verdict, *verdict.trace, golden_file(cell),
               {.always_tolerant = options_.always_tolerant || options_.rounding_variant != 0,
                .accept_command = accept_command(cell, options_)});
}

void SuiteRun::add_real_gpu_findings(Verdict& verdict, const Cell& cell) {
  if (verdict.golden == Match::missing && !verdict.trace->error && has_nearest_profile(cell.gpu)) {
    std::string advice = advice_from_golden(*verdict.trace, golden_file(on_nearest_profile(cell)));
    if (!advice.empty()) verdict.notes.push_back(std::move(advice));
  }
  if (const auto probe = probes_.find(cell.name().id()); probe != probes_.end()) {
    if (const JobResult* const result = pool_.wait_for(probe->second)) {
      std::ranges::copy(result->notes, std::back_inserter(verdict.notes));
      if (!result->failure.empty()) verdict.notes.push_back("the probe failed: " + result->failure);
    }
  }
  if (verdict.status != Status::fail) return;
  if (std::optional<Verdict> second = judge_run(cell, rerun_of(cell))) {
    compare_with_golden(*second, cell);
    verdict.reproducible = second->status == Status::fail;
  }
}

std::optional<Verdict> SuiteRun::verdict(const Cell& cell) {
  std::optional<Verdict> verdict = verdict_without_golden(cell);
  if (!verdict || verdict->status == Status::skip) return verdict;
  compare_with_golden(*verdict, cell);
  if (!verdict->emulated) add_real_gpu_findings(*verdict, as_it_ran(cell));
  if (verdict->trace && options_.op_trace_folder) {
    const auto recorded = op_trace_file(*options_.op_trace_folder, representative_of(cell).name());
    const auto own = op_trace_file(*options_.op_trace_folder, verdict->name);
    if (own != recorded) write_file(own, read_file(recorded));
    verdict->has_op_trace = true;
  }
  if (verdict->status == Status::fail) suggest_commands(*verdict, as_it_ran(cell), options_);
  return verdict;
}

}  // namespace amp_regress
