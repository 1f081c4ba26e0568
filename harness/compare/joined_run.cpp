#include "harness/compare/joined_run.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>

#include "harness/io/files.h"

namespace amp_regress {
namespace {

// A probe takes 55 to 75 bytes. The first step is where two runs can be compared most closely, so
// it keeps single ops unless it is larger than this.
constexpr std::size_t most_probes_in_first_step = 10'000;
constexpr std::size_t most_probes_in_later_step = 160;

bool is_state(const Probe& probe) { return probe.kind <= ProbeKind::buffer; }

bool is_single_op(const Probe& probe) {
  return probe.kind == ProbeKind::forward_op || probe.kind == ProbeKind::backward_op;
}

// A step only stores the weights that have changed, so those of a dropped step move to the next.
void add_missing_state(TracedStep& step, const std::map<std::string_view, Probe>& earlier) {
  std::map<std::string_view, Probe> missing = earlier;
  for (const Probe& probe : step.probes) {
    if (is_state(probe)) missing.erase(probe.site.name);
  }
  for (auto& [name, probe] : missing) step.probes.push_back(std::move(probe));
}

// Each kind gets an equal share, at even distances. The four probes of a parameter go by its name,
// so they stay together, and stay the same from step to step.
std::vector<bool> sample_of(const TracedStep& step) {
  constexpr std::size_t share = most_probes_in_later_step / 6;
  std::array<std::size_t, probe_kind_count> totals{};
  std::map<std::string_view, std::size_t> trained;
  for (const Probe& probe : step.probes) {
    ++totals.at(static_cast<int>(probe.kind));
    if (probe.kind >= ProbeKind::gradient) trained.emplace(probe.site.name, 0);
  }
  for (std::size_t number = 0; auto& [name, place] : trained) place = number++;
  const auto is_taken = [](std::size_t place, std::size_t total) {
    return place * share % total < share;
  };
  std::array<std::size_t, probe_kind_count> places{};
  std::vector<bool> keeps;
  for (const Probe& probe : step.probes) {
    const auto kind = static_cast<int>(probe.kind);
    const auto parameter = trained.find(probe.site.name);
    keeps.push_back(parameter != trained.end()
                        ? is_taken(parameter->second, trained.size())
                        : !is_single_op(probe) &&
                              (is_taken(places.at(kind)++, totals.at(kind)) || probe.is_outermost));
  }
  return keeps;
}

void thin(TracedStep& step, bool is_first) {
  if (step.probes.size() <= (is_first ? most_probes_in_first_step : most_probes_in_later_step)) {
    return;
  }
  std::vector<bool> keeps;
  keeps.reserve(step.probes.size());
  for (const Probe& probe : step.probes) keeps.push_back(!is_single_op(probe));
  step.is_thinned =
      !is_first && std::cmp_greater(std::ranges::count(keeps, true), most_probes_in_later_step);
  keep_probes(step, step.is_thinned ? sample_of(step) : keeps);
}

TracedStep merged_step(const std::vector<StoredRun>& ranks, int number) {
  std::vector<TracedStep> parts;
  parts.reserve(ranks.size());
  for (const StoredRun& rank : ranks) parts.push_back(rank.step(number));
  return merged_ranks(std::move(parts));
}

void keep_state_of_evaluation(const TracedStep& step, std::map<std::string_view, Probe>& state) {
  for (const Probe& probe : step.probes) {
    if (!step.trains && is_state(probe)) state.insert_or_assign(probe.site.name, probe);
  }
}

void add_facts(RunFacts& facts, const RunFacts& own) {
  facts.environment.merge(Properties(own.environment));
  for (const std::string& gap : own.gaps) {
    if (std::ranges::count(facts.gaps, gap) == 0) facts.gaps.push_back(gap);
  }
}

}  // namespace

std::string joined_run(const std::vector<std::vector<std::filesystem::path>>& stages,
                       RunFacts facts) {
  RunEncoder encoder;
  std::string bytes = RunEncoder::start();
  bool trains = false;
  for (const auto& files : stages) {
    std::vector<StoredRun> ranks;
    int steps = std::numeric_limits<int>::max();
    for (const std::filesystem::path& file : files) {
      const std::uint64_t limit = std::numeric_limits<std::int64_t>::max();
      ranks.emplace_back(read_file(file, limit), file.string(), /*may_be_cut=*/true);
      steps = std::min(steps, ranks.back().step_count());
    }
    if (ranks.empty()) continue;
    add_facts(facts, ranks[0].facts());
    std::map<std::string_view, Probe> state;
    bool has_begun = false;
    for (int number = 0; number < steps; ++number) {
      TracedStep step = merged_step(ranks, number);
      if (step.trains && !std::exchange(trains, true)) {
        encoder = {};
        bytes = RunEncoder::start();
        has_begun = false;
      }
      keep_state_of_evaluation(step, state);
      if (trains && !step.trains) continue;
      step.begins_process = !std::exchange(has_begun, true);
      if (step.trains) add_missing_state(step, std::exchange(state, {}));
      bytes += encoder.block_of(step);
    }
    if (std::ranges::any_of(ranks, [&](const StoredRun& x) { return x.step_count() > steps; })) {
      facts.gaps.push_back(fmt::format("the steps that only some ranks took, after {}", steps));
    }
  }
  return bytes + encoder.block_of(facts);
}

std::string golden_of(const StoredRun& run) {
  RunEncoder encoder;
  std::string bytes = RunEncoder::start();
  for (int number = 0; number < run.step_count(); ++number) {
    TracedStep step = run.step(number);
    thin(step, number == 0);
    bytes += encoder.block_of(step);
  }
  return bytes + encoder.block_of(run.facts());
}

}  // namespace amp_regress
