#include "harness/suite/job.h"

#include "harness/trace/trace_json.h"

namespace amp_regress {
namespace {

Json json_of(const std::optional<Trace>& trace) {
  Json object;
  if (trace) add_trace(object, *trace);
  return object;
}

// A path may hold any bytes, and a JSON string only UTF-8.
Json json_of_path(const std::string& path) {
  return std::vector<unsigned char>(path.begin(), path.end());
}

std::string read_path(const JsonReader& bytes) {
  std::string path;
  for (const JsonReader& byte : bytes.items()) path += static_cast<char>(byte.count());
  return path;
}

}  // namespace

std::string encode(const Job& job) {
  return compact_text({{"cell", job.cell.id()},
                       {"cuda_index", job.cuda_index},
                       {"seed", job.seed ? Json(std::to_string(*job.seed)) : Json()},
                       {"steps", json_or_null(job.steps)},
                       {"loss_scale", json_or_null(job.loss_scale)},
                       {"rounding_variant", job.rounding_variant},
                       {"round_trip", job.round_trip},
                       {"explain", job.explain},
                       {"verbose", job.verbose},
                       {"probe", job.probe},
                       {"resume_file", json_of_path(job.resume_file)},
                       {"save_file", json_of_path(job.save_file)},
                       {"op_trace_file", json_of_path(job.op_trace_file)}});
}

Job decode_job(std::string_view line) {
  const JsonReader message = JsonReader::parse(line, "a worker's job");
  const auto cell = parse_cell_name(message["cell"].text());
  if (!cell) message["cell"].fail("not a cell name");
  Job job{.cell = *cell,
          .cuda_index = static_cast<int>(message["cuda_index"].count()),
          .rounding_variant = static_cast<int>(message["rounding_variant"].count()),
          .round_trip = message["round_trip"].boolean(),
          .explain = message["explain"].boolean(),
          .verbose = message["verbose"].boolean(),
          .probe = message["probe"].boolean(),
          .resume_file = read_path(message["resume_file"]),
          .save_file = read_path(message["save_file"]),
          .op_trace_file = read_path(message["op_trace_file"])};
  if (const auto seed = message.find("seed")) job.seed = std::stoull(seed->text());
  if (const auto steps = message.find("steps")) job.steps = static_cast<int>(steps->count());
  if (const auto scale = message.find("loss_scale")) job.loss_scale = scale->number();
  return job;
}

std::string encode(const JobResult& result) {
  return compact_text({{"trace", json_of(result.trace)},
                       {"resumed", json_of(result.resumed)},
                       {"resumed_at", result.resumed_at},
                       {"warnings", result.warnings},
                       {"failure", result.failure},
                       {"is_bad_input", result.is_bad_input},
                       {"notes", result.notes},
                       {"explanation", result.explanation},
                       {"explanation_json", result.explanation_json}});
}

JobResult decode_result(std::string_view line) {
  const JsonReader message = JsonReader::parse(line, "a worker's result");
  JobResult result{.resumed_at = static_cast<int>(message["resumed_at"].count()),
                   .warnings = message["warnings"].texts(),
                   .failure = message["failure"].text(),
                   .is_bad_input = message["is_bad_input"].boolean(),
                   .notes = message["notes"].texts(),
                   .explanation = message["explanation"].text(),
                   .explanation_json = message["explanation_json"].text()};
  if (const auto trace = message.find("trace")) result.trace = read_trace(*trace);
  if (const auto resumed = message.find("resumed")) result.resumed = read_trace(*resumed);
  return result;
}

}  // namespace amp_regress
