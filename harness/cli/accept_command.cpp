#include <fmt/format.h>

#include <chrono>
#include <iostream>
#include <set>

#include "harness/cli/commands.h"
#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/report/output_folder.h"
#include "harness/report/wording.h"
#include "harness/suite/cells.h"
#include "harness/trace/acceptance.h"

namespace amp_regress {
namespace {

struct PendingUpdate {
  Cell cell;
  GoldenUpdate update;
  std::vector<WorkerPool::Ticket> reruns;
};

class Acceptance {
 public:
  explicit Acceptance(SuiteRun& run) : run_(run) {}

  void consider(const Cell& cell, const Verdict& verdict) {
    if (verdict.status == Status::skip) return;
    if (verdict.status == Status::fail || !verdict.trace)
      return refuse(cell, failure_text(verdict));
    if (!seen_.insert(run_.golden_file(cell)).second) return;
    const Cell representative = representative_of(cell);
    Trace trace = *verdict.trace;
    trace.id = representative.name().id();
    try {
      if (auto update = update_for(trace, cell.gpu.emulated(), run_.golden_file(cell))) {
        submit({.cell = representative, .update = std::move(*update)});
      } else {
        ++unchanged_;
      }
    } catch (const NewerFormatError& error) {
      refuse(cell, fmt::format("  {}\n", error.what()));
    }
  }

  void write_all() {
    for (PendingUpdate& pending : pending_) {
      if (!measure(pending)) continue;
      const GoldenUpdate& update = pending.update;
      write_file(run_.golden_file(pending.cell), golden_text(update.golden));
      ++(update.is_new ? added_ : changed_);
      std::cout << (update.is_new ? "new      " : "changed  ") << pending.cell.name().id() << '\n';
      for (const std::string& change : update.changes) std::cout << "  " << change << '\n';
      const auto chaotic = chaotic_steps(update.golden.trace, update.golden.tolerance);
      if (!chaotic.empty()) {
        std::cout << fmt::format("  too chaotic to compare across environments at {} of {} steps\n",
                                 chaotic.size(), update.golden.trace.steps.size());
      }
      std::cout.flush();
    }
    std::cout << fmt::format("goldens: {} new, {} changed, {} unchanged, {} refused\n", added_,
                             changed_, unchanged_, refused_);
  }

  [[nodiscard]] bool refused_any() const { return refused_ > 0; }

 private:
  void submit(PendingUpdate pending) {
    for (const int variant : pending.update.reruns) {
      Job job = job_for(pending.cell);
      job.rounding_variant = variant;
      pending.reruns.push_back(run_.pool().submit(job));
    }
    pending_.push_back(std::move(pending));
  }

  bool measure(PendingUpdate& pending) {
    std::vector<Trace> reruns;
    bool was_warned = false;
    for (const WorkerPool::Ticket ticket : pending.reruns) {
      const JobResult* const result = run_.pool().wait_for(ticket);
      if (result == nullptr) return false;
      if (!result->trace) {
        refuse(pending.cell, fmt::format("  in a rerun for its tolerance, {}\n", result->failure));
        return false;
      }
      reruns.push_back(*result->trace);
      was_warned = was_warned || !result->warnings.empty();
    }
    pending.update.measure(reruns, was_warned);
    return true;
  }

  void refuse(const Cell& cell, const std::string& reasons) {
    ++refused_;
    std::cout << "REFUSED  " << cell.name().id() << '\n' << reasons;
  }

  SuiteRun& run_;
  std::set<std::filesystem::path> seen_;
  std::vector<PendingUpdate> pending_;
  int added_ = 0;
  int changed_ = 0;
  int unchanged_ = 0;
  int refused_ = 0;
};

}  // namespace

int accept_goldens(const Options& options, const SuiteOptions& suite) {
  const auto start = std::chrono::steady_clock::now();
  const auto [cells, plan] = chosen_cells(options);
  prepare_folder(suite.golden_folder);
  if (options.out) prepare_folder(*options.out);
  warn_of_orphaned_goldens(suite.golden_folder);

  stop_pools_on_signals();
  SuiteRun run(cells, suite);
  Acceptance acceptance(run);
  RunReport report = empty_report(options, plan);
  for (const Cell& cell : cells) {
    std::optional<Verdict> verdict = run.verdict_without_golden(cell);
    report.interrupted = report.interrupted || !verdict;
    if (verdict) acceptance.consider(cell, *verdict);
    add_verdict(report, cell, verdict.value_or(skipped(cell, std::string(interrupted_reason))));
  }
  acceptance.write_all();
  finish_report(report, start);
  if (options.out) write_output_folder(*options.out, report);
  return acceptance.refused_any() ? exit_failed : exit_passed;
}

}  // namespace amp_regress
