#include "harness/report/html.h"

#include <functional>
#include <limits>
#include <map>

#include "harness/io/digest.h"
#include "harness/io/json_writer.h"
#include "harness/report/page_sources.h"
#include "harness/report/page_text.h"
#include "harness/report/wording.h"
#include "harness/trace/comparison.h"

namespace amp_regress {
namespace {

// Holds each value once. Cells share runs, goldens, controls and environments.
class Pool {
 public:
  std::size_t index_of(Json value) {
    const auto [found, is_new] = indices_.emplace(compact_text(value), values_.size());
    if (is_new) values_.push_back(std::move(value));
    return found->second;
  }

  [[nodiscard]] const Json& values() const { return values_; }

 private:
  std::map<std::string, std::size_t> indices_;
  Json values_ = Json::array();
};

// The page reads the text only when its cell is opened.
template <typename Quantity>
std::string series_in(const Trace& trace, Quantity quantity) {
  std::vector<double> values;
  values.reserve(trace.steps.size());
  for (const StepRecord& step : trace.steps) {
    values.push_back(static_cast<double>(std::invoke(quantity, step)));
  }
  return series_text(values);
}

class CellWriter {
 public:
  explicit CellWriter(const RunReport& report) : report_(report) {}

  // What is empty is left out.
  Json json_of(const Verdict& cell) {
    Json entry{{"id", cell.name.id()}, {"state", words_for(state_of(cell)).name}};
    const auto add_name = [&](const char* key, const auto& value) {
      if (value) entry[key] = name_of(*value);
    };
    add_name("expected", cell.expected);
    add_name("outcome", cell.outcome);
    add_name("golden", cell.golden);
    add_name("resume", cell.resume);
    const auto add_text = [&](const char* key, const auto& value) {
      if (!value.empty()) entry[key] = value;
    };
    add_text("reasons", cell.reasons);
    add_text("notes", remarks_on(report_, cell));
    add_text("command", cell.command);
    for (const NextCommand& next : cell.next_commands) {
      entry["next"].push_back(Json::array({next.purpose, next.command}));
    }
    add_text("host", cell.host);
    add_text("uuid", cell.gpu_uuid);
    if (cell.reproducible) entry["reproducible"] = *cell.reproducible;
    if (const auto summary = summary_of(report_, cell)) {
      entry["run"] = shared_.index_of(json_of(*summary, cell));
    }
    return entry;
  }

  [[nodiscard]] const Json& shared() const { return shared_.values(); }

 private:
  Json json_of(const TraceSummary& summary, const Verdict& cell) {
    Json run{{"digest", to_hex(summary.digest)},
             {"steps", summary.steps},
             {"skipped", summary.skipped_steps},
             {"badGrad", json_or_null(summary.first_bad_grad_step)},
             {"badLoss", json_or_null(summary.first_bad_loss_step)}};
    if (!cell.trace) return run;
    run["settings"] = shared_.index_of(cell.trace->settings);
    run["environment"] = shared_.index_of(cell.trace->environment);
    if (!cell.trace->measure.empty()) run["measure"] = cell.trace->measure;
    run["own"] = curves_of(*cell.trace);
    if (cell.golden_trace) run["golden"] = curves_of(*cell.golden_trace);
    if (cell.control_trace) run["control"] = curves_of(*cell.control_trace);
    if (cell.golden_trace && cell.golden == Match::mismatch) {
      const auto difference = first_difference(*cell.trace, *cell.golden_trace);
      if (difference) run["leavesGolden"] = difference->step;
    }
    return run;
  }

  std::size_t curves_of(const Trace& trace) {
    Json curves{{"loss", series_in(trace, &StepRecord::loss)},
                {"norm", series_in(trace, &StepRecord::grad_norm)},
                {"scale", series_in(trace, &StepRecord::loss_scale)},
                {"skipped", series_in(trace, &StepRecord::skipped)}};
    if (!trace.measure.empty()) {
      curves["measure"] = series_in(trace, [](const StepRecord& step) {
        return step.measure.value_or(std::numeric_limits<double>::quiet_NaN());
      });
    }
    return shared_.index_of(std::move(curves));
  }

  const RunReport& report_;
  Pool shared_;
};

Json changes_for_page(const BaselineChanges& changes) {
  Json cells = Json::array();
  for (const CellChange& change : changes.cells) {
    cells.push_back(
        {{"id", change.id}, {"label", label_of(change.kind)}, {"detail", change.detail}});
  }
  return {{"environment", changes.environment}, {"cells", std::move(cells)}};
}

Json page_data(const RunReport& report) {
  Json data{{"passed", has_passed(report)},
            {"counts", counts_text(report)},
            {"facts", Json::array({report.finished, shard_text(report), judging_text(report),
                                   versions_text(report)})},
            {"sources", report.sources},
            {"baseline", report.baseline ? changes_for_page(*report.baseline) : Json()}};
  for (const char* list : {"states", "devices", "problems", "cells"}) data[list] = Json::array();
  for (const StateWords& words : state_words) {
    data["states"].push_back({{"name", words.name}, {"mark", words.mark}, {"label", words.label}});
  }
  for (const DeviceColumn& device : devices_of(report)) {
    data["devices"].push_back({{"name", device.name}, {"emulated", device.emulated}});
  }
  for (const Problem& problem : problems_of(report)) data["problems"].push_back(problem.message);
  CellWriter writer(report);
  for (const Verdict& cell : report.cells) data["cells"].push_back(writer.json_of(cell));
  data["shared"] = writer.shared();
  return data;
}

}  // namespace

std::string html_text(const RunReport& report) {
  return filled(
      page_html,
      {{"style", page_style}, {"data", script_data(page_data(report))}, {"script", page_script}});
}

}  // namespace amp_regress
