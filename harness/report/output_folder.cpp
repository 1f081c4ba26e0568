#include "harness/report/output_folder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/io/digest.h"
#include "harness/io/files.h"
#include "harness/io/json_reader.h"
#include "harness/io/json_writer.h"
#include "harness/trace/trace_file.h"

namespace amp_regress {
namespace {

constexpr int format_version = 1;
constexpr const char* results_name = "results.json";

template <typename Enum>
Json name_or_null(const std::optional<Enum>& value) {
  return value ? Json(name_of(*value)) : Json();
}

Json json_of(const Verdict& cell) {
  const auto& trace = cell.trace;
  Json entry{{"id", cell.name.id()},
             {"scenario", cell.name.scenario},
             {"device", cell.name.device},
             {"emulated", cell.emulated},
             {"precision", name_of(cell.name.precision)},
             {"guard", cell.name.guard},
             {"scaler", name_of(cell.name.scaler)},
             {"expected", name_or_null(cell.expected)},
             {"outcome", name_or_null(cell.outcome)},
             {"status", name_of(cell.status)},
             {"golden", name_or_null(cell.golden)},
             {"resume", name_or_null(cell.resume)},
             {"digest", trace ? Json(to_hex(digest_of(*trace))) : Json()},
             {"steps", trace ? Json(trace->steps.size()) : Json()},
             {"skipped_steps", trace ? Json(skipped_steps(*trace)) : Json()},
             {"first_bad_grad_step", trace ? json_or_null(first_bad_grad_step(*trace)) : Json()},
             {"first_bad_loss_step", trace ? json_or_null(first_bad_loss_step(*trace)) : Json()},
             {"unemulated_ops", trace ? Json(trace->unemulated_ops) : Json::array()},
             {"op_trace", cell.has_op_trace},
             {"notes", cell.notes}};
  if (cell.status != Status::pass) entry["reason"] = fmt::to_string(fmt::join(cell.reasons, "\n"));
  return entry;
}

}  // namespace

std::filesystem::path trace_file(const std::filesystem::path& folder, const CellName& cell) {
  return folder / "traces" / cell.file();
}

std::filesystem::path op_trace_file(const std::filesystem::path& folder, const CellName& cell) {
  return folder / "ops" / cell.file();
}

void write_output_folder(const std::filesystem::path& folder, const RunReport& report) {
  Json cells = Json::array();
  for (const Verdict& cell : report.cells) {
    cells.push_back(json_of(cell));
    if (cell.trace) write_file(trace_file(folder, cell.name), trace_text(*cell.trace));
  }
  Json document = json_document("results", format_version);
  document["environment"] = report.environment;
  document["seed"] = json_or_null(report.seed);
  document["interrupted"] = report.interrupted;
  document["cells"] = std::move(cells);
  // Last, so that it never names a trace that is not there yet.
  write_file(folder / results_name, diffable_text(document));
}

StoredResults parse_results(std::string_view text, const std::string& file) {
  const JsonReader document = JsonReader::parse(text, file);
  document.check_format("results", format_version);
  StoredResults results{.environment = document["environment"].text_members()};
  for (const JsonReader& entry : document["cells"].items()) {
    const auto name = parse_cell_name(entry["id"].text());
    if (!name) entry["id"].fail("not a cell name");
    StoredCell cell{.name = *name, .has_op_trace = entry["op_trace"].boolean()};
    cell.was_skipped =
        entry["status"].text() == name_of(Status::skip) && !document["interrupted"].boolean();
    if (const auto digest = entry.find("digest")) cell.digest = digest->digest();
    if (!results.cells.emplace(name->id(), cell).second) entry["id"].fail("listed twice");
  }
  return results;
}

StoredResults read_results(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / results_name;
  return parse_results(read_file(file), file.string());
}

}  // namespace amp_regress
