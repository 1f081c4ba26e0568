#include "harness/trace/golden.h"

#include <cmath>

#include "harness/io/files.h"
#include "harness/trace/trace_json.h"

namespace amp_regress {
namespace {

constexpr int golden_format_version = 1;

Json json_of(const StepRange& range) {
  const auto end = [](int step) { return step == StepRange::never ? Json() : Json(step); };
  return Json::array({end(range.earliest), end(range.latest)});
}

StepRange read_range(const JsonReader& entry) {
  const std::vector<JsonReader> ends = entry.items();
  if (ends.size() != 2) entry.fail("expected an earliest and a latest step");
  const auto end = [](const JsonReader& step) {
    return step.is_null() ? StepRange::never : static_cast<int>(step.count());
  };
  return {.earliest = end(ends[0]), .latest = end(ends[1])};
}

Json json_of(const StepTolerance& tolerance, std::size_t step) {
  Json bounds = Json::array();
  for (const double bound : tolerance.bounds)
    bounds.push_back(std::isinf(bound) ? Json() : Json(bound));
  return {{"step", step},
          {"bounds", bounds},
          {"skips", tolerance.skips},
          {"scale_doublings", tolerance.scale_doublings}};
}

StepTolerance read_step_tolerance(const JsonReader& entry, std::size_t quantities) {
  StepTolerance tolerance{.skips = static_cast<int>(entry["skips"].count()),
                          .scale_doublings = static_cast<int>(entry["scale_doublings"].count())};
  for (const JsonReader& bound : entry["bounds"].items()) {
    tolerance.bounds.push_back(bound.is_null() ? unbounded : bound.number());
  }
  if (tolerance.bounds.size() != quantities) entry["bounds"].fail("expected one per quantity");
  return tolerance;
}

}  // namespace

std::string golden_text(const Golden& golden) {
  Json document = json_document("golden", golden_format_version);
  add_trace(document, golden.trace);
  document["repeats_exactly"] = golden.repeats_exactly;
  document["event_ranges"] = {
      {"first_bad_grad_step", json_of(golden.tolerance.first_bad_grad_step)},
      {"first_bad_loss_step", json_of(golden.tolerance.first_bad_loss_step)}};
  Json steps = Json::array();
  for (const StepTolerance& step : golden.tolerance.steps)
    steps.push_back(json_of(step, steps.size()));
  document["tolerance"] = std::move(steps);
  return checksummed_text(std::move(document));
}

Golden parse_golden(std::string_view text, const std::string& file) {
  const JsonReader document = JsonReader::parse(text, file);
  document.check_format("golden", golden_format_version);
  Golden golden{.trace = read_trace(document),
                .repeats_exactly = document["repeats_exactly"].boolean(),
                .altered = document["checksum"].digest() != document.checksum()};
  const JsonReader events = document["event_ranges"];
  golden.tolerance.first_bad_grad_step = read_range(events["first_bad_grad_step"]);
  golden.tolerance.first_bad_loss_step = read_range(events["first_bad_loss_step"]);
  for (const JsonReader& entry : document["tolerance"].items()) {
    golden.tolerance.steps.push_back(read_step_tolerance(entry, quantity_count(golden.trace)));
  }
  if (golden.tolerance.steps.size() != golden.trace.steps.size()) {
    document["tolerance"].fail("altered: expected one entry per step");
  }
  return golden;
}

std::optional<Golden> load_golden(const std::filesystem::path& file) {
  std::error_code error;
  if (!std::filesystem::exists(file, error) && !error) return std::nullopt;
  return parse_golden(read_file(file), file.string());
}

}  // namespace amp_regress
