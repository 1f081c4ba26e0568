#include "harness/compare/run_file.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <functional>

#include "harness/compare/byte_stream.h"
#include "harness/io/digest.h"
#include "harness/io/files.h"
#include "harness/io/json_reader.h"
#include "harness/io/json_writer.h"

namespace amp_regress {
namespace {

constexpr std::string_view run_format = "amp_regress run trace ";
constexpr int run_format_version = 1;
constexpr std::uint64_t largest_run_file = std::uint64_t{1} << 33U;
constexpr std::uint64_t largest_count = std::uint64_t{1} << 56U;
constexpr std::uint64_t largest_int = 1'000'000'000;
constexpr std::size_t block_head_bytes = 2 * sizeof(std::uint64_t);
enum class Block : std::uint8_t { step, facts };

std::string framed(Block kind, std::string_view content) {
  const std::string body = static_cast<char>(kind) + std::string(content);
  ByteWriter out;
  out.fixed<std::uint64_t>(body.size());
  out.fixed(digest_of(body));
  return out.bytes + body;
}

// Single ops are most of a file, and they only serve to find a place.
bool has_short_sketch(ProbeKind kind) {
  return kind == ProbeKind::forward_op || kind == ProbeKind::backward_op;
}

void write_flags(ByteWriter& out, std::initializer_list<bool> flags) {
  unsigned word = 0;
  for (unsigned bit = 0; const bool flag : flags) word |= unsigned{flag} << bit++;
  out.count(word);
}

void read_flags(ByteReader& in, std::initializer_list<bool*> flags) {
  auto word = in.count<unsigned>((1U << flags.size()) - 1);
  for (bool* const flag : flags) *flag = (std::exchange(word, word >> 1U) & 1U) != 0;
}

void write_probe(ByteWriter& out, const Probe& probe,
                 const std::function<std::size_t(std::string_view)>& number_of) {
  const ProbeSite& site = probe.site;
  const Sketch& sketch = probe.sketch;
  out.count(static_cast<unsigned>(probe.kind));
  write_flags(out, {probe.is_evaluation, probe.is_outermost});
  for (const auto text : {site.name, site.op, site.arguments, site.file, site.code}) {
    out.count(number_of(text));
  }
  for (const int number : {site.line, probe.turn, probe.lapses}) out.count(number);
  out.count(probe.sources.size());
  for (const int source : probe.sources) out.count(source);
  out.count(sketch.count);
  out.count(sketch.width);
  out.fixed(sketch.shapes);
  for (const double sum : sketch.sums) out.fixed(static_cast<float>(sum));
  out.fixed(static_cast<float>(sketch.size()));
  if (has_short_sketch(probe.kind)) return;
  out.fixed(static_cast<float>(sketch.gap()));
  out.count(sketch.nonfinite);
  out.count(sketch.fraction_bits);
  out.fixed(sketch.bits);
  if (probe.kind == ProbeKind::gradient) out.fixed(static_cast<float>(probe.mask_error));
  if (probe.kind != ProbeKind::update) return;
  out.fixed(static_cast<float>(probe.along_gradient));
  out.fixed(static_cast<float>(probe.along_weight));
}

Probe read_probe(ByteReader& in, const std::vector<std::string_view>& texts, std::size_t probes) {
  Probe probe{.kind = in.count<ProbeKind>(probe_kind_count - 1)};
  ProbeSite& site = probe.site;
  Sketch& sketch = probe.sketch;
  read_flags(in, {&probe.is_evaluation, &probe.is_outermost});
  for (auto* const text : {&site.name, &site.op, &site.arguments, &site.file, &site.code}) {
    *text = texts[in.count(texts.size() - 1)];
  }
  for (int* const number : {&site.line, &probe.turn, &probe.lapses}) {
    *number = in.count<int>(largest_int);
  }
  probe.sources.resize(in.count(in.rest.size()));
  for (int& source : probe.sources) source = in.count<int>(probes - 1);
  sketch.count = in.count(largest_count);
  sketch.width = in.count(largest_count);
  sketch.shapes = in.fixed<std::uint32_t>();
  for (double& sum : sketch.sums) sum = in.fixed<float>();
  sketch.squares = std::pow(double{in.fixed<float>()}, 2);
  if (has_short_sketch(probe.kind)) return probe;
  sketch.gap_squares = std::pow(double{in.fixed<float>()}, 2);
  sketch.nonfinite = in.count(largest_count);
  sketch.fraction_bits = in.count<int>(23);
  sketch.bits = in.fixed<std::uint64_t>();
  if (probe.kind == ProbeKind::gradient) probe.mask_error = in.fixed<float>();
  if (probe.kind != ProbeKind::update) return probe;
  probe.along_gradient = in.fixed<float>();
  probe.along_weight = in.fixed<float>();
  return probe;
}

void check_first_line(ByteReader& in) {
  const std::size_t end = in.rest.find('\n');
  int version = 0;
  if (in.rest.starts_with(run_format) && end != std::string_view::npos) {
    if (in.rest[end - 1] == '\r') {
      in.fail("its line ends were converted; mark it as binary in .gitattributes");
    }
    std::from_chars(&in.rest[run_format.size()], &in.rest[end], version);
  }
  if (version < 1) in.fail("this is no trace of amp_regress check");
  if (version > run_format_version) {
    throw NewerFormatError(
        fmt::format("{}: format version {} needs a later amp_regress, and this "
                    "one reads up to {}",
                    in.place, version, run_format_version));
  }
  in.take(end + 1);
}

}  // namespace

std::string RunEncoder::start() { return fmt::format("{}{}\n", run_format, run_format_version); }

std::string RunEncoder::block_of(const TracedStep& step) {
  std::vector<std::string_view> new_texts;
  const auto number_of = [&](std::string_view text) -> std::size_t {
    if (text.empty()) return 0;
    const auto [entry, is_new] = numbers_.try_emplace(text.data(), numbers_.size() + 1);
    if (is_new) new_texts.push_back(text);
    return entry->second;
  };
  ByteWriter out;
  write_flags(out, {step.trains, step.is_skipped, step.begins_process, step.is_thinned,
                    step.has_rounded_source, step.has_swayed_choice, step.has_carried_values});
  out.count(step.fraction_bits);
  for (const double number : {step.loss, step.gradient_norm, step.choice_error, step.mask_error}) {
    out.fixed(number);
  }
  out.fixed(step.bits);
  out.count(step.facts.size());
  for (const auto& [name, value] : step.facts) {
    out.count(number_of(lasting_text(name)));
    out.fixed(value);
  }
  out.count(step.probes.size());
  for (const Probe& probe : step.probes) write_probe(out, probe, number_of);

  ByteWriter head;
  head.count(new_texts.size());
  for (const std::string_view text : new_texts) head.text(text);
  ++steps_;
  return framed(Block::step, head.bytes + out.bytes);
}

std::string RunEncoder::block_of(const RunFacts& facts) const {
  return framed(Block::facts, compact_text({{"steps", steps_},
                                            {"environment", facts.environment},
                                            {"gaps", facts.gaps},
                                            {"error", facts.error},
                                            {"reached_limit", facts.reached_limit}}));
}

StoredRun::StoredRun(std::string bytes, std::string file, bool may_be_cut)
    : bytes_(std::move(bytes)), file_(std::move(file)) {
  ByteReader in{bytes_, file_};
  check_first_line(in);
  bool is_whole = false;
  while (!in.rest.empty()) {
    const std::string place = fmt::format("{}: byte {}", file_, bytes_.size() - in.rest.size());
    is_whole = false;
    if (in.rest.size() < block_head_bytes) break;
    const auto length = in.fixed<std::uint64_t>();
    const auto checksum = in.fixed<std::uint64_t>();
    if (length > in.rest.size()) break;
    ByteReader block{in.take(length), place};
    if (digest_of(block.rest) != checksum) block.fail("this block is damaged");
    if (block.count<Block>(1) == Block::facts) {
      const JsonReader json = JsonReader::parse(block.rest, place);
      if (json["steps"].count() != step_count()) block.fail("steps are missing ahead of this");
      facts_ = {.environment = json["environment"].text_members(),
                .gaps = json["gaps"].texts(),
                .error = json["error"].text(),
                .reached_limit = json["reached_limit"].boolean()};
      is_whole = true;
      continue;
    }
    for (auto count = block.count(block.rest.size()); count > 0; --count) {
      texts_.push_back(lasting_text(block.text()));
    }
    steps_.push_back(
        {static_cast<std::size_t>(block.rest.data() - bytes_.data()), block.rest.size()});
  }
  if (!is_whole && !may_be_cut) {
    in.fail(fmt::format("the file is cut short, after {} whole steps", step_count()));
  }
}

StoredRun StoredRun::in_folder(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / run_file_name;
  return {read_file(file, largest_run_file), file.string()};
}

TracedStep StoredRun::step(int number) const {
  const Span span = steps_.at(number);
  ByteReader in{std::string_view(bytes_).substr(span.start, span.length),
                fmt::format("{}: step {}", file_, number)};
  TracedStep step;
  read_flags(in, {&step.trains, &step.is_skipped, &step.begins_process, &step.is_thinned,
                  &step.has_rounded_source, &step.has_swayed_choice, &step.has_carried_values});
  step.fraction_bits = in.count<int>(23);
  for (double* const x : {&step.loss, &step.gradient_norm, &step.choice_error, &step.mask_error}) {
    *x = in.fixed<double>();
  }
  step.bits = in.fixed<std::uint64_t>();
  for (auto count = in.count(in.rest.size()); count > 0; --count) {
    const std::string_view name = texts_[in.count(texts_.size() - 1)];
    step.facts.emplace(name, in.fixed<double>());
  }
  const auto probes = in.count<std::size_t>(in.rest.size() / sizeof(Sketch::sums) * 2);
  step.probes.reserve(probes);
  while (step.probes.size() < probes) step.probes.push_back(read_probe(in, texts_, probes));
  return step;
}

}  // namespace amp_regress
