#include "harness/diagnosis/shadow/follower.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "harness/diagnosis/observed/masks.h"
#include "harness/dispatch/tensor_elements.h"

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

// These sum in fp32, so their own error is that of rounding their twin. That spares a second run.
bool rounds_only_its_result(const WideOp& op) {
  return op.rounding() == Format::bf16 &&
         (op.traits().role == Role::product || op.traits().name == "convolution_backward" ||
          (op.traits().treatment == Treatment::attention && !op.hides_dropout()));
}

// As `x @ weight` is. Scores such as `q @ k.T` are not, nor are angles, poses and projections,
// whose sums have few terms.
bool multiplies_by_weight(const WideOp& op, int learned_inputs) {
  if (!op.traits().product || op.inputs().size() < 2) return false;
  const bool is_geometry = op.traits().role == Role::product &&
                           op.traits().product == Operation::matrix_product &&
                           op.inputs().back().dim() > 1 && op.inputs().back().size(-2) <= 4;
  return learned_inputs < 2 && !is_geometry;
}

bool adds_to_residual_stream(const WideOp& op, int learned_inputs) {
  return op.traits().role == Role::add && learned_inputs == 2 && op.results()[0].dim() > 2;
}

bool divides_like_by_like(const WideOp& op, int learned_inputs) {
  return op.traits().role == Role::div && learned_inputs > 0 && op.inputs().size() == 2 &&
         op.inputs()[0].sizes() == op.inputs()[1].sizes();
}

// Taking bf16's eps counts as a rounding to it.
std::optional<Format> note_format(const WideOp& op, CodePlace& place) {
  const bool takes_eps = op.takes_eps_of_bf16();
  const std::optional<Format> format = takes_eps ? Format::bf16 : op.rounding();
  place.takes_eps_of_bf16 |= takes_eps;
  if (format) place.format = *format;
  return format;
}

// What an op's results take over from its inputs' twins.
struct Ancestry {
  std::shared_ptr<std::vector<Source>> sources = std::make_shared<std::vector<Source>>();
  int learned_inputs = 0;
  bool is_constant = false;
  bool rounds_to_fp16 = false;
};

Ancestry ancestry_of(const WideOp& op, std::optional<Format> format, Twins& twins) {
  Ancestry all{.is_constant = !op.traits().product && op.written() == 0,
               .rounds_to_fp16 = format == Format::fp16};
  for (const at::Tensor& input : op.inputs()) {
    const Twin* const twin = twins.find(input);
    if (twin == nullptr) continue;
    all.sources->push_back(twin->blame);
    all.learned_inputs += twin->follows_product ? 1 : 0;
    all.is_constant &= twin->is_constant;
    all.rounds_to_fp16 |= twin->rounds_to_fp16;
  }
  return all;
}

// Each value moves by up to half a spacing. Masks, small counts and powers of two have lost
// nothing.
at::Tensor before_one_rounding(const at::Tensor& values) {
  const int bits = limits_of(storage_of(values.scalar_type())).fraction_bits;
  const at::Tensor wide = widened(values);
  const auto [digits, exponents] = at::frexp(wide);
  const at::Tensor is_whole = wide.frac().eq(0) & exponents.le(bits + 1);
  const at::Tensor is_exact = is_whole | (digits * 16).frac().eq(0) | wide.le(-least_mask_size);
  constexpr double golden_ratio = 0.6180339887;  // Its multiples spread evenly.
  const at::Tensor shifts = (at::arange(wide.numel(), wide.options()) * golden_ratio).frac() - 0.5;
  const at::Tensor spacings = at::exp2((exponents - bits - 1).to(at::kFloat));
  return wide.where(is_exact, wide + shifts.view(wide.sizes()) * spacings);
}

}  // namespace

int Follower::assume_one_rounding(const at::Tensor& buffer, const ObservedOp& reader, Role role) {
  const int place = places_.place_of(reader, role, /*reads_stored_rounding=*/true);
  places_[place].format = storage_of(buffer.scalar_type());
  const at::Tensor whole = whole_storage_of(buffer);
  Versions values{before_one_rounding(whole)};
  for (std::size_t version = 1; version < version_count; ++version) {
    if (ledger_.is_exact_in(version, places_[place].origin)) values.at(version) = values[0].clone();
  }
  Twin& twin = twins_.store(whole, values);
  twin.blame = measure(whole, values[0],
                       {.sources = std::make_shared<std::vector<Source>>(), .place = place});
  return place;
}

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

Source Follower::measure(const at::Tensor& real, const at::Tensor& exact, Attribution result) {
  const at::Tensor twin = twins_.version_of(real, 0);
  result.whole = meter_.gap(real, twin, Masks::leave_out);
  if (exact.defined()) {
    result.own = result.sources->empty()
                     ? result.whole
                     : meter_.gap(real, exact.to(real.device()), Masks::leave_out);
  } else if (result.rounds_once) {
    result.own = meter_.gap(twin.to(real.scalar_type()), twin, Masks::leave_out);
  }
  if (result.is_ratio) result.from_one = meter_.gap(at::ones_like(twin), twin, Masks::leave_out);
  auto blame = std::make_shared<Blame>();
  meter_.then([this, blame, result] { *blame = blame_for(result, places_); });
  return blame;
}

std::shared_ptr<const std::vector<Source>> Follower::follow(WideOp& op, const ObservedOp& observed,
                                                            WeightUse use) {
  const int place = places_.place_of(observed, op.traits().role);
  const std::optional<Format> format = note_format(op, places_[place]);
  const auto [sources, learned_inputs, is_constant, rounds_to_fp16] =
      ancestry_of(op, format, twins_);
  const bool is_forward = places_[place].site.phase == Phase::forward;
  const bool is_layer =
      is_forward && use != WeightUse::without && multiplies_by_weight(op, learned_inputs);
  const bool is_residual = is_forward && adds_to_residual_stream(op, learned_inputs);
  const bool is_ratio = is_forward && divides_like_by_like(op, learned_inputs);
  places_.origin(places_[place].origin).is_layer |= is_layer || is_residual;
  const bool rounds_once =
      rounds_only_its_result(op) && !sources->empty() && !ledger_.has_suspects();
  std::vector<at::Tensor> local;
  if ((format && !rounds_once) || op.hides_dropout()) {
    local = op.run([](const at::Tensor&) { return at::Tensor(); });
  }
  const auto wide = versions_of(op, places_[place].origin, local);
  if (op.hides_dropout()) local.clear();  // Without its mask, the op's own error is unknown.
  // A copy that rounds nothing has its input's error.
  const bool only_copies = op.traits().treatment == Treatment::cast && !format;

  for (std::size_t i = 0; i < op.results().size(); ++i) {
    const at::Tensor& real = op.results()[i];
    const Versions values = values_of(op, i, wide, use == WeightUse::cast);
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
        .adds = op.traits().adds,
        .is_layer = is_layer,
        .is_residual = is_residual,
        .rounds_once = rounds_once,
        .is_ratio = is_ratio && !places_[place].shows_disagreement};
    Twin& twin = twins_.store(real, values);
    twin.place = place;
    twin.is_constant = is_constant;
    twin.rounds_to_fp16 = rounds_to_fp16;
    twin.is_new_gradient = places_[place].site.phase == Phase::backward;
    twin.follows_product = op.traits().product || learned_inputs > 0;
    twin.blame = only_copies && result.written == 1
                     ? sources->at(0)
                     : measure(real, counterpart_of(op, i, local), result);
  }
  return sources;
}

}  // namespace amp_regress
