#include "harness/diagnosis/shadow/follower.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "harness/trace/shadow_thresholds.h"

namespace amp_regress {
namespace {

// A kernel in fp32 may give fewer results, or other statistics for its backward pass.
at::Tensor counterpart_of(const WideOp& op, std::size_t index,
                          const std::vector<at::Tensor>& wide) {
  const bool fits = index < wide.size() && wide[index].defined() &&
                    can_have_twin(op.results()[index]) &&
                    wide[index].sizes() == op.results()[index].sizes();
  return fits ? wide[index] : at::Tensor();
}

bool is_real_memory(const at::Tensor& values, const WideOp& op) {
  return std::ranges::any_of(op.inputs(),
                             [&](const at::Tensor& input) { return values.is_alias_of(input); });
}

// Adds what the real op has added to the exact result of its own inputs.
void add_own_errors(std::vector<at::Tensor>& wide, const WideOp& op,
                    const std::vector<at::Tensor>& local) {
  for (std::size_t i = 0; i < op.results().size(); ++i) {
    const at::Tensor exact = counterpart_of(op, i, local);
    if (!exact.defined() || !counterpart_of(op, i, wide).defined()) continue;
    const at::Tensor& real = op.results()[i];
    const at::Tensor error = widened(real) - exact.to(real.device());
    wide[i] = error.nan_to_num_(0, 0, 0).add_(wide[i].to(real.device()));
  }
}

}  // namespace

bool Follower::reads_twin(const WideOp& op) const {
  return std::ranges::any_of(
      op.inputs(), [&](const at::Tensor& input) { return twins_.find(input) != nullptr; });
}

std::array<std::vector<at::Tensor>, version_count> Follower::versions_of(
    WideOp& op, int origin, const std::vector<at::Tensor>& local) {
  std::array<std::vector<at::Tensor>, version_count> all;
  for (std::size_t version = 0; version < version_count; ++version) {
    const bool is_exact =
        !op.hides_dropout() && (version == 0 || ledger_.is_exact_in(version, origin));
    const bool differs = std::ranges::any_of(op.inputs(), [&](const at::Tensor& input) {
      const Twin* const twin = twins_.find(input);
      return twin != nullptr && twin->flat.at(version).defined();
    });
    if (!differs) {
      if (is_exact) all.at(version) = local;
      continue;
    }
    all.at(version) =
        op.run([&](const at::Tensor& input) { return twins_.version_of(input, version); });
    if (!is_exact) add_own_errors(all.at(version), op, local);
  }
  return all;
}

Versions Follower::values_of(const WideOp& op, std::size_t index,
                             const std::array<std::vector<at::Tensor>, version_count>& wide,
                             bool may_borrow) {
  Versions values;
  for (std::size_t version = 0; version < version_count; ++version) {
    at::Tensor& value = values.at(version) = counterpart_of(op, index, wide.at(version));
    if (!value.defined() || !is_real_memory(value, op)) continue;
    may_borrow ? twins_.note_loan(value) : void(value = value.clone());
  }
  return values;
}

Follower::Source Follower::measure(const at::Tensor& real, const at::Tensor& exact,
                                   Attribution result) {
  const at::Tensor ours = widened(real);
  result.whole = meter_.gap(ours, twins_.version_of(real, 0), Masks::leave_out);
  if (exact.defined()) {
    result.own = result.sources->empty()
                     ? result.whole
                     : meter_.gap(ours, exact.to(real.device()), Masks::leave_out);
  }
  auto blame = std::make_shared<Blame>();
  meter_.then([this, blame, result] { *blame = blame_for(result); });
  return blame;
}

void Follower::follow(WideOp& op, const ObservedOp& observed, bool may_borrow) {
  const std::optional<Format> format = op.rounding();
  const int place = places_.place_of(observed, op.traits().role);
  if (format) places_[place].format = *format;
  const auto sources = std::make_shared<std::vector<Source>>();
  bool follows_product = op.traits().product.has_value();
  bool is_constant = !follows_product && op.written() == 0;
  for (const at::Tensor& input : op.inputs()) {
    const Twin* const twin = twins_.find(input);
    if (twin == nullptr) continue;
    sources->push_back(twin->blame);
    follows_product |= twin->follows_product;
    is_constant &= twin->is_constant;
  }
  std::vector<at::Tensor> local;
  if (format || op.hides_dropout()) local = op.run([](const at::Tensor&) { return at::Tensor(); });
  const auto wide = versions_of(op, places_[place].origin, local);
  if (op.hides_dropout()) local.clear();  // Without its mask, the op's own error is unknown.
  // A copy that rounds nothing has its input's error.
  const bool only_copies = op.traits().treatment == Treatment::cast && !format;

  for (std::size_t i = 0; i < op.results().size(); ++i) {
    const at::Tensor& real = op.results()[i];
    const Versions values = values_of(op, i, wide, may_borrow);
    if (!values[0].defined()) {
      if (i < op.written() && real.defined()) twins_.forget(real);
      continue;
    }
    const Twin* const earlier = twins_.find(real);
    const Attribution result{
        .sources = sources,
        .rest = earlier == nullptr ? nullptr : earlier->blame,
        .written = std::min(
            1.0, static_cast<double>(real.nbytes()) / static_cast<double>(real.storage().nbytes())),
        .place = place,
        .adds = op.traits().adds};
    Twin& twin = twins_.store(real, values);
    twin.is_constant = is_constant;
    twin.follows_product = follows_product;
    twin.blame = only_copies && result.written == 1
                     ? sources->at(0)
                     : measure(real, counterpart_of(op, i, local), result);
  }
}

Blame Follower::blame_for(const Attribution& result) {
  Blame blame{.error = result.written * result.whole->error(),
              .size = result.written * result.whole->size()};
  const auto weight_of = [&](const Source& source) {
    return result.adds ? source->error : std::pow(source->relative_error(), 2);
  };
  double weights = 0;
  double worst_input = 0;
  for (const Source& source : *result.sources) {
    weights += weight_of(source);
    worst_input = std::max(worst_input, source->relative_error());
  }
  const double own = result.own == nullptr ? 0 : result.written * result.own->error();
  double inherited = weights > 0 ? std::max(0.0, blame.error - own) : 0;
  // The two may cancel in part, as in (w + delta) - delta, and then both are to blame for the rest.
  if (result.adds && own > blame.error) inherited = blame.error * weights / (weights + own);
  for (const Source& source : *result.sources) {
    if (inherited > 0) blame.add_shares(*source, inherited * weight_of(source) / weights);
  }
  CodePlace& place = places_[result.place];
  if (inherited > 0 && blame.size > 0 && place.site.phase == Phase::forward) {
    const double gain = std::sqrt(inherited / blame.size) / worst_input;
    if (gain >= thresholds::notable_gain) blame.note_gain(result.place, gain);
  }
  if (own > 0) {
    blame.add_share(
        {.origin = place.origin, .place = result.place, .part = blame.error - inherited});
    if (result.own->roots[0] > place.own_error) {
      place.own_error = result.own->roots[0];
      place.size = result.own->roots[1];
    }
  }
  if (result.rest && result.written < 1) {
    blame.add_shares(*result.rest, result.rest->error);
    blame.error += result.rest->error;
    blame.size += result.rest->size;
  }
  return blame;
}

}  // namespace amp_regress
