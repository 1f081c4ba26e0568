// Any bytes must give a value or an InputError, from every reader of stored files. What does parse
// must be safe to compare and to write again.
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "harness/compare/compare_runs.h"
#include "harness/compare/joined_run.h"
#include "harness/io/digest.h"
#include "harness/io/input_error.h"
#include "harness/report/baseline.h"
#include "harness/report/completeness.h"
#include "harness/report/html.h"
#include "harness/report/junit.h"
#include "harness/report/markdown.h"
#include "harness/report/results_file.h"
#include "harness/trace/checkpoint_file.h"
#include "harness/trace/comparison.h"
#include "harness/trace/golden.h"
#include "harness/trace/op_trace.h"
#include "harness/trace/trace_file.h"

namespace amp_regress {
namespace {

void read_golden(std::string_view text) {
  const Golden golden = parse_golden(text, "fuzz");
  const Golden again = parse_golden(golden_text(golden), "again");
  if (again.altered || first_difference(again.trace, golden.trace)) std::abort();
  first_difference(again.trace, golden.trace, golden.tolerance);
  chaotic_steps(golden.trace, golden.tolerance);
}

void read_op_trace(std::string_view text) {
  const OpTrace trace = parse_op_trace(text, "fuzz");
  if (first_differing_op(trace, parse_op_trace(op_trace_text(trace), "again"))) std::abort();
}

// No mutation would get past a block's checksum.
std::string with_checksums_mended(std::string bytes) {
  std::array<std::uint64_t, 2> head{};  // A block's length, and its checksum.
  std::size_t start = bytes.find('\n') + 1;
  while (bytes.size() - start >= sizeof head) {
    std::memcpy(head.data(), &bytes[start], sizeof head);
    if (head[0] > bytes.size() - start - sizeof head) break;
    head[1] = digest_of(std::string_view(bytes).substr(start + sizeof head, head[0]));
    std::memcpy(&bytes[start], head.data(), sizeof head);
    start += sizeof head + head[0];
  }
  return bytes;
}

void read_run(std::string_view bytes) {
  const StoredRun run(with_checksums_mended(std::string(bytes)), "fuzz");
  const StoredRun golden(golden_of(run), "golden");
  // A run has its own bits, so only another one has its passes and updates judged.
  static const StoredRun sample = StoredRun::in_folder(AMP_REGRESS_SAMPLE_RUN);
  for (const auto& [a, b] : {std::pair(&golden, &run), {&sample, &run}, {&run, &sample}}) {
    const RunDiff diff = compare_runs({"a", *a}, {"b", *b});
    describe(diff);
    diff_json(diff);
  }
}

void read_results(std::string_view text) {
  const RunReport report = parse_results(text, "fuzz").report;
  const RunReport again = parse_results(results_text(report), "again").report;
  if (!changes_since(again, report).cells.empty()) std::abort();
  missing_shards(report.shards);
  html_text(report);
  junit_text(report);
  markdown_text(report);
}

}  // namespace
}  // namespace amp_regress

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace amp_regress;
  using Reader = void (*)(std::string_view);
  for (const Reader read : std::initializer_list<Reader>{
           read_golden, read_op_trace, [](std::string_view text) { parse_trace(text, "fuzz"); },
           read_results, read_run,
           [](std::string_view bytes) { parse_checkpoint(bytes, "fuzz"); }}) {
    try {
      read({reinterpret_cast<const char*>(data), size});
    } catch (const InputError&) {
      continue;
    }
  }
  return 0;
}
