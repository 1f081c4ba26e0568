#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>
#include <iostream>
#include <set>

#include "harness/cli/commands.h"
#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/report/output_folder.h"
#include "harness/report/wording.h"
#include "harness/suite/cell_training.h"
#include "harness/suite/cells.h"
#include "harness/trace/comparison.h"

namespace amp_regress {
namespace {

// A golden that is about to be written.
struct Update {
  Cell cell;
  Golden golden;
  bool is_new = false;
  std::string change;
  std::vector<WorkerPool::Ticket> reruns;  ///< None where the old tolerance still holds.
};

class Acceptance {
 public:
  explicit Acceptance(SuiteRun& run) : run_(run) {}

  void consider(const Cell& cell, const Verdict& verdict) {
    if (verdict.status == Status::skip) return;
    if (verdict.status == Status::fail || !verdict.trace)
      return refuse(cell, failure_text(verdict));
    if (!seen_.insert(run_.golden_file(cell)).second) return;
    Update update{.cell = representative_of(cell), .golden = {.trace = *verdict.trace}};
    update.golden.trace.id = update.cell.name().id();
    try {
      const std::optional<Golden> old = load_golden(run_.golden_file(cell));
      update.is_new = !old;
      if (old && !find_change(update, *old)) {
        ++unchanged_;
        return;
      }
    } catch (const NewerFormatError& error) {
      return refuse(cell, fmt::format("  {}\n", error.what()));
    } catch (const InputError& error) {
      update.change = error.what();
    }
    if (update.golden.tolerance.steps.empty()) submit_reruns(update);
    updates_.push_back(std::move(update));
  }

  void write_all() {
    for (Update& update : updates_) {
      if (!update.reruns.empty() && !measure(update)) continue;
      write_file(run_.golden_file(update.cell), golden_text(update.golden));
      ++(update.is_new ? added_ : changed_);
      std::cout << (update.is_new ? "new      " : "changed  ") << update.cell.name().id() << '\n';
      if (!update.change.empty()) std::cout << "  " << update.change << '\n';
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
  // Says how the update differs from the old golden, if it does.
  static bool find_change(Update& update, const Golden& old) {
    const Trace& trace = update.golden.trace;
    std::vector<std::string> changes = changes_between(old.trace.settings, trace.settings);
    if (const auto difference = old.repeats_exactly
                                    ? first_difference(trace, old.trace)
                                    : first_difference(trace, old.trace, old.tolerance)) {
      changes.push_back(describe(*difference, "the old golden"));
    }
    if (old.altered) changes.emplace_back("the old golden did not match its checksum");
    if (changes.empty() && old.repeats_exactly) update.golden.tolerance = old.tolerance;
    std::ranges::move(changes_between(old.trace.environment, trace.environment),
                      std::back_inserter(changes));
    update.change = fmt::to_string(fmt::join(changes, "\n  "));
    return !changes.empty();
  }

  void submit_reruns(Update& update) {
    Job job = job_for(update.cell);
    // A real GPU also repeats the run as it is, to show whether it can.
    for (job.rounding_variant = update.cell.gpu.emulated() ? 1 : 0;
         job.rounding_variant <= tolerance_reruns; ++job.rounding_variant) {
      update.reruns.push_back(run_.pool().submit(job));
    }
  }

  bool measure(Update& update) {
    std::vector<Trace> reruns;
    // One equal repeat may be luck, so PyTorch's warning of a non-deterministic kernel overrules
    // it.
    bool was_warned = false;
    for (const WorkerPool::Ticket ticket : update.reruns) {
      const JobResult* const result = run_.pool().wait_for(ticket);
      if (result == nullptr) return false;
      if (!result->trace) {
        refuse(update.cell, fmt::format("  in a rerun for its tolerance, {}\n", result->failure));
        return false;
      }
      reruns.push_back(*result->trace);
      was_warned = was_warned || !result->warnings.empty();
    }
    update.golden.repeats_exactly =
        update.cell.gpu.emulated() ||
        (!was_warned && !first_difference(reruns.front(), update.golden.trace));
    update.golden.tolerance = measure_tolerance(update.golden.trace, reruns);
    return true;
  }

  void refuse(const Cell& cell, const std::string& reasons) {
    ++refused_;
    std::cout << "REFUSED  " << cell.name().id() << '\n' << reasons;
  }

  SuiteRun& run_;
  std::set<std::filesystem::path> seen_;
  std::vector<Update> updates_;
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
