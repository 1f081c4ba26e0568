#include "harness/report/results_file.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cmath>

#include "harness/io/digest.h"
#include "harness/io/json_reader.h"
#include "harness/io/json_writer.h"
#include "harness/io/names.h"

namespace amp_regress {
namespace {

constexpr int format_version = 1;
constexpr std::string_view own_trace = "own";

// A trace's digest leaves out the norms, which an edited golden may have changed.
std::uint64_t key_of(const Trace& trace) {
  std::vector<std::uint64_t> words{digest_of(trace)};
  for (const StepRecord& step : trace.steps) {
    for (const double value : quantities_of(step)) {
      words.push_back(std::isnan(value) ? 1 : std::bit_cast<std::uint64_t>(value));
    }
  }
  return digest_of(words);
}

template <typename Enum>
Json name_or_null(const std::optional<Enum>& value) {
  return value ? Json(name_of(*value)) : Json();
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const std::optional<TraceReference>& reference) {
  if (!reference) return {};
  return reference->key ? Json(to_hex(*reference->key)) : Json(own_trace);
}

Json json_of(const Verdict& cell, const std::optional<TraceSummary>& trace) {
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
             {"digest", trace ? Json(to_hex(trace->digest)) : Json()},
             {"steps", trace ? Json(trace->steps) : Json()},
             {"skipped_steps", trace ? Json(trace->skipped_steps) : Json()},
             {"first_bad_grad_step", trace ? json_or_null(trace->first_bad_grad_step) : Json()},
             {"first_bad_loss_step", trace ? json_or_null(trace->first_bad_loss_step) : Json()},
             {"unemulated_ops", trace ? Json(trace->unemulated_ops) : Json::array()},
             {"op_trace", cell.has_op_trace},
             {"golden_trace", json_of(reference_to(cell.golden_trace, cell))},
             {"control_trace", json_of(reference_to(cell.control_trace, cell))},
             {"host", text_or_null(cell.host)},
             {"gpu_uuid", text_or_null(cell.gpu_uuid)},
             {"reproducible", json_or_null(cell.reproducible)},
             {"command", text_or_null(cell.command)},
             {"next_commands", Json::array()},
             {"notes", cell.notes}};
  for (const NextCommand& next : cell.next_commands) {
    entry["next_commands"].push_back({{"purpose", next.purpose}, {"command", next.command}});
  }
  if (cell.status != Status::pass) entry["reason"] = fmt::to_string(fmt::join(cell.reasons, "\n"));
  return entry;
}

Json json_of(const BaselineChanges& changes) {
  Json cells = Json::array();
  for (const CellChange& change : changes.cells) {
    cells.push_back(
        {{"id", change.id}, {"change", name_of(change.kind)}, {"detail", change.detail}});
  }
  return {{"environment", changes.environment}, {"cells", std::move(cells)}};
}

// `last` is the enum's last value.
template <typename Enum>
Enum read_enum(const JsonReader& entry, Enum last) {
  const std::string name = entry.text();
  std::vector<std::string_view> names;
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    names.push_back(name_of(static_cast<Enum>(i)));
    if (names.back() == name) return static_cast<Enum>(i);
  }
  entry.fail(fmt::format("expected one of {}", fmt::join(names, ", ")));
}

// A script that writes results of its own need not know these fields.
template <typename Value>
Value read_or_default(const JsonReader& entry, const std::string& key,
                      Value (JsonReader::*read)() const) {
  const auto member = entry.find(key);
  return member ? (*member.*read)() : Value{};
}

std::optional<int> read_step(const JsonReader& entry, const std::string& key) {
  const auto step = entry.find(key);
  return step ? std::optional(static_cast<int>(step->count())) : std::nullopt;
}

std::optional<TraceReference> read_reference(const JsonReader& entry, const std::string& key) {
  const auto member = entry.find(key);
  if (!member) return std::nullopt;
  return member->text() == own_trace ? TraceReference{} : TraceReference{.key = member->digest()};
}

Verdict read_verdict(const JsonReader& entry) {
  const auto name = parse_cell_name(entry["id"].text());
  if (!name) entry["id"].fail("not a cell name");
  Verdict cell{.name = *name,
               .emulated = entry["emulated"].boolean(),
               .status = read_enum(entry["status"], Status::skip)};
  if (const auto found = entry.find("expected"))
    cell.expected = read_enum(*found, Outcome::healthy);
  if (const auto found = entry.find("outcome")) cell.outcome = read_enum(*found, Outcome::healthy);
  if (const auto found = entry.find("golden")) cell.golden = read_enum(*found, Match::missing);
  if (const auto found = entry.find("resume")) cell.resume = read_enum(*found, Match::mismatch);
  if (const auto found = entry.find("reproducible")) cell.reproducible = found->boolean();
  if (cell.status != Status::pass) {
    cell.reasons = split(read_or_default(entry, "reason", &JsonReader::text), '\n');
  }
  cell.notes = read_or_default(entry, "notes", &JsonReader::texts);
  for (const JsonReader& next : read_or_default(entry, "next_commands", &JsonReader::items)) {
    cell.next_commands.push_back(
        {.purpose = next["purpose"].text(), .command = next["command"].text()});
  }
  cell.has_op_trace = read_or_default(entry, "op_trace", &JsonReader::boolean);
  cell.command = read_or_default(entry, "command", &JsonReader::text);
  cell.host = read_or_default(entry, "host", &JsonReader::text);
  cell.gpu_uuid = read_or_default(entry, "gpu_uuid", &JsonReader::text);
  return cell;
}

TraceSummary read_summary(const JsonReader& entry) {
  return {.digest = entry["digest"].digest(),
          .steps = static_cast<int>(entry["steps"].count()),
          .skipped_steps = static_cast<int>(entry["skipped_steps"].count()),
          .first_bad_grad_step = read_step(entry, "first_bad_grad_step"),
          .first_bad_loss_step = read_step(entry, "first_bad_loss_step"),
          .unemulated_ops = read_or_default(entry, "unemulated_ops", &JsonReader::texts)};
}

ShardRecord read_shard(const JsonReader& entry) {
  const auto count = entry["count"].count(shard_limit);
  const auto index = entry["index"].count(count);
  if (index == 0) entry["index"].fail("shards count from 1");
  return {.shard = {.index = static_cast<int>(index), .count = static_cast<int>(count)},
          .plan = entry["plan"].digest(),
          .selection = entry["selection"].text()};
}

// A seed takes all 64 bits, one more than JsonReader::count gives.
std::optional<std::uint64_t> read_seed(const JsonReader& document, std::string_view text) {
  if (!document.find("seed")) return std::nullopt;
  const Json seed = Json::parse(text).at("seed");
  if (!seed.is_number_unsigned()) document["seed"].fail("expected a whole number");
  return seed.get<std::uint64_t>();
}

RunReport read_run(const JsonReader& document) {
  RunReport report{.environment = document["environment"].text_members(),
                   .sources = read_or_default(document, "sources", &JsonReader::text_members),
                   .interrupted = read_or_default(document, "interrupted", &JsonReader::boolean),
                   .seconds = read_or_default(document, "seconds", &JsonReader::number),
                   .finished = read_or_default(document, "finished", &JsonReader::text),
                   .merged = read_or_default(document, "merged", &JsonReader::boolean)};
  if (std::isnan(report.seconds) || report.seconds < 0 || report.seconds > 1e12) {
    document["seconds"].fail("not a duration");
  }
  for (const JsonReader& entry : read_or_default(document, "shards", &JsonReader::items)) {
    report.shards.push_back(read_shard(entry));
  }
  for (const JsonReader& entry : read_or_default(document, "required", &JsonReader::items)) {
    if (!is_plain_name(entry.text())) entry.fail("not a device name");
    report.required_devices.push_back(entry.text());
  }
  for (const JsonReader& entry : read_or_default(document, "problems", &JsonReader::items)) {
    report.problems.push_back({.kind = read_enum(entry["kind"], Problem::Kind::interrupted),
                               .message = entry["message"].text()});
  }
  return report;
}

}  // namespace

std::optional<TraceReference> reference_to(const std::optional<Trace>& other, const Verdict& cell) {
  if (!other) return std::nullopt;
  const std::uint64_t key = key_of(*other);
  return cell.trace && key_of(*cell.trace) == key ? TraceReference{} : TraceReference{.key = key};
}

std::string results_text(const RunReport& report) {
  Json document = json_document("results", format_version);
  document["environment"] = report.environment;
  document["seed"] = json_or_null(report.seed);
  document["interrupted"] = report.interrupted;
  document["finished"] = text_or_null(report.finished);
  document["seconds"] = std::round(report.seconds * 1000) / 1000;
  document["merged"] = report.merged;
  document["shards"] = Json::array();
  for (const ShardRecord& record : report.shards) {
    document["shards"].push_back({{"index", record.shard.index},
                                  {"count", record.shard.count},
                                  {"plan", to_hex(record.plan)},
                                  {"selection", record.selection}});
  }
  document["required"] = report.required_devices;
  document["problems"] = Json::array();
  for (const Problem& problem : problems_of(report)) {
    document["problems"].push_back({{"kind", name_of(problem.kind)}, {"message", problem.message}});
  }
  document["baseline"] = report.baseline ? json_of(*report.baseline) : Json();
  document["sources"] = report.sources;
  Json cells = Json::array();
  for (const Verdict& cell : report.cells) cells.push_back(json_of(cell, summary_of(report, cell)));
  document["cells"] = std::move(cells);
  return diffable_text(document);
}

StoredResults parse_results(std::string_view text, const std::string& file) {
  const JsonReader document = JsonReader::parse(text, file);
  document.check_format("results", format_version);
  StoredResults results{.report = read_run(document)};
  results.report.seed = read_seed(document, text);
  for (const JsonReader& entry : document["cells"].items()) {
    const std::string id = results.report.cells.emplace_back(read_verdict(entry)).name.id();
    const TraceReferences references{.golden = read_reference(entry, "golden_trace"),
                                     .control = read_reference(entry, "control_trace")};
    if (!results.references.emplace(id, references).second) entry["id"].fail("listed twice");
    if (entry.find("digest")) results.report.stored_summaries[id] = read_summary(entry);
  }
  return results;
}

}  // namespace amp_regress
