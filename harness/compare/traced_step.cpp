#include "harness/compare/traced_step.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "harness/io/digest.h"

namespace amp_regress {
namespace {

// All ranks hold the same of these, so the first rank that has one stands for all.
bool is_replicated(ProbeKind kind) {
  return kind <= ProbeKind::optimizer_state || kind >= ProbeKind::applied_gradient;
}

void add_rank(TracedStep& whole, const TracedStep& rank) {
  whole.loss += rank.loss;
  whole.is_skipped = whole.is_skipped || rank.is_skipped;
  whole.has_rounded_source = whole.has_rounded_source || rank.has_rounded_source;
  whole.has_carried_values = whole.has_carried_values || rank.has_carried_values;
  whole.has_swayed_choice = whole.has_swayed_choice || rank.has_swayed_choice;
  whole.fraction_bits = std::min(whole.fraction_bits, rank.fraction_bits);
  whole.choice_error = std::max(whole.choice_error, rank.choice_error);
  whole.mask_error = std::max(whole.mask_error, rank.mask_error);
  whole.bits += rank.bits;
  for (auto& [name, value] : whole.facts) {
    const auto theirs = rank.facts.find(name);
    if (name.ends_with(step_facts::generator) && theirs != rank.facts.end()) {
      value += theirs->second;
    }
  }
}

}  // namespace

std::string_view lasting_text(std::string_view text) {
  static auto* const texts = new std::unordered_set<std::string>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return *texts->emplace(text).first;
}

std::uint64_t identity_of(const Probe& probe) {
  const auto address = [](std::string_view text) {
    return text.empty() ? 0 : std::bit_cast<std::uint64_t>(text.data());
  };
  const bool is_tensors = probe.sketch.width == 0;
  const std::array<std::uint64_t, 7> words{
      static_cast<std::uint64_t>(probe.kind) * 2 + (probe.is_evaluation ? 1 : 0),
      address(probe.site.name),
      is_tensors ? 0 : address(probe.site.op),
      is_tensors ? 0 : address(probe.site.file),
      static_cast<std::uint64_t>(is_tensors ? 0 : probe.site.line),
      static_cast<std::uint64_t>(probe.turn),
      static_cast<std::uint64_t>(probe.sketch.width)};
  return digest_of(words);
}

TracedStep merged_ranks(std::vector<TracedStep> ranks) {
  TracedStep whole = std::move(ranks.front());
  if (ranks.size() == 1) return whole;
  std::unordered_map<std::uint64_t, int> numbers;
  for (const Probe& probe : whole.probes) numbers.emplace(identity_of(probe), numbers.size());
  std::vector<int> holders(whole.probes.size(), 1);
  for (TracedStep& rank : std::span(ranks).subspan(1)) {
    add_rank(whole, rank);
    std::vector<int> own_numbers;
    own_numbers.reserve(rank.probes.size());
    for (const Probe& probe : rank.probes) {
      own_numbers.push_back(numbers.emplace(identity_of(probe), numbers.size()).first->second);
    }
    for (std::size_t i = 0; i < rank.probes.size(); ++i) {
      Probe& probe = rank.probes[i];
      if (own_numbers[i] == std::ssize(whole.probes)) {
        for (int& source : probe.sources) source = own_numbers[source];
        whole.probes.push_back(std::move(probe));
        holders.push_back(1);
      } else if (!is_replicated(probe.kind)) {
        Probe& known = whole.probes[own_numbers[i]];
        known.sketch.add(probe.sketch);
        known.lapses = std::max(known.lapses, probe.lapses);
        known.mask_error = std::max(known.mask_error, probe.mask_error);
        ++holders[own_numbers[i]];
      }
    }
  }
  // Data parallelism takes the mean. Where a loop sums, its applied gradients tell.
  for (std::size_t i = 0; i < whole.probes.size(); ++i) {
    Probe& probe = whole.probes[i];
    if (probe.kind >= ProbeKind::loss) probe.sketch.scale(1.0 / holders[i]);
  }
  whole.loss /= static_cast<double>(ranks.size());
  return whole;
}

void keep_probes(TracedStep& step, const std::vector<bool>& keeps) {
  std::vector<int> numbers(keeps.size(), -1);
  std::vector<Probe> kept;
  for (std::size_t i = 0; i < keeps.size(); ++i) {
    if (!keeps[i]) continue;
    numbers[i] = static_cast<int>(kept.size());
    kept.push_back(std::move(step.probes[i]));
  }
  for (Probe& probe : kept) {
    for (int& source : probe.sources) source = numbers[source];
    std::erase(probe.sources, -1);
  }
  step.probes = std::move(kept);
}

}  // namespace amp_regress
