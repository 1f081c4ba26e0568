#include "harness/diagnosis/findings/step_sample.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "harness/diagnosis/observed/masks.h"
#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

constexpr std::int64_t sample_size = 256;
constexpr std::size_t results_limit = 100'000;
// Rounding alone leaves under 1% in any format here, so an error of this size was magnified.
constexpr double far_error = 0.1;

// The same places for the same shape, scattered so that they line up with no axis.
std::vector<double> sample_of(const at::Tensor& tensor) {
  constexpr std::int64_t large_prime = 2'654'435'761;
  at::Tensor values = computable(tensor);
  if (tensor.numel() > sample_size) {
    const at::Tensor places = at::arange(sample_size, tensor.options().dtype(at::kLong));
    values = values.take(places.mul_(large_prime).remainder_(tensor.numel()));
  }
  values = values.to(at::kCPU, at::kDouble).contiguous();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
}

double relative_error(const std::vector<double>& values, const std::vector<double>& exact) {
  double differences = 0;
  double squares = 0;
  for (std::size_t i = 0; i < std::min(values.size(), exact.size()); ++i) {
    // Each format has a mask value of its own.
    const bool is_mask = is_masked(values[i]) && is_masked(exact[i]);
    if (is_mask || !std::isfinite(values[i] - exact[i])) continue;
    differences += std::pow(values[i] - exact[i], 2);
    squares += std::pow(exact[i], 2);
  }
  return squares == 0 ? 0 : std::sqrt(differences / squares);
}

// Many ops only move values about, whatever their type.
bool is_exact(const ObservedOp& op, const std::vector<double>& values) {
  if (!is_low_precision(op.outputs()[0].tensor.scalar_type()) || op.multiply_adds() > 0)
    return false;
  const std::vector<at::Tensor> wide = op.outputs_in(at::kFloat);
  return !wide.empty() && sample_of(wide[0]) == values;
}

bool has_axes(const Operand& operand) { return operand.tensor.dim() > 0; }

double unit_roundoff_of(const ObservedOp& op, at::ScalarType type) {
  Format format = storage_of(type);
  if (type == at::kFloat && op.multiply_adds() > 0) {
    const auto kind =
        has_word(op.base_name(), "convolution") ? at::Float32Op::CONV : at::Float32Op::MATMUL;
    const auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, kind);
    if (precision == at::Float32Precision::TF32) format = Format::tf32;
  }
  return format == Format::fp32 ? 0 : std::ldexp(1, -limits_of(format).fraction_bits - 1);
}

std::size_t culprit_behind(const SampledOps& results, std::size_t place,
                           const std::vector<double>& errors) {
  const auto size_of_error = [&](std::size_t source) {
    return errors[source] * results[source].fault.result.range.largest();
  };
  while (!results[place].sources.empty()) {
    const SampledOp& result = results[place];
    const std::size_t source = std::ranges::max(result.sources, {}, size_of_error);

    // A product may round its operands and its sums too. Any other op rounds once, so an error
    // above that was handed to it.
    const bool is_own = result.is_product ? errors[place] <= 4 * result.unit_roundoff ||
                                                errors[source] < errors[place] / 2
                                          : errors[place] <= result.unit_roundoff;
    if ((result.unit_roundoff > 0 && is_own) || errors[source] == 0) break;
    place = source;
  }
  return place;
}

std::map<std::string, std::vector<std::size_t>> places_by_key(const SampledOps& ops) {
  std::map<std::string, std::vector<std::size_t>> places;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    if (!ops[i].key.empty()) places[ops[i].key].push_back(i);
  }
  return places;
}

}  // namespace

void StepSample::note(const ObservedOp& op, const SiteTracker& sites) {
  // Gradients differ by their loss scale, and by every ReLU that rounding flips.
  if (sites.phase() != Phase::forward || op.outputs().empty()) return;
  if (results_.size() == results_limit) return;
  const Operand& output = op.outputs()[0];
  SampledOp result{.fault = op.fault(sites.site(op), FaultKind::rounding, output),
                   .values = sample_of(output.tensor),
                   .unit_roundoff = unit_roundoff_of(op, output.tensor.scalar_type()),
                   .is_product = op.multiply_adds() > 0};
  if (is_exact(op, result.values)) result.unit_roundoff = 0;
  for (const Operand& input : op.inputs()) {
    const auto maker = makers_.find(storage_key(input.tensor));
    if (maker != makers_.end()) result.sources.push_back(maker->second.place);
  }

  if (has_word(op.base_name(), "copy") || op.base_name() == "clone") {
    const bool rounds = op.inputs().size() == 1 &&
                        op.inputs()[0].tensor.sizes() == output.tensor.sizes() &&
                        op.inputs()[0].tensor.scalar_type() != output.tensor.scalar_type();
    result.own_error = rounds ? relative_error(result.values, sample_of(op.inputs()[0].tensor)) : 0;

  } else if (std::ranges::any_of(op.inputs(), has_axes)) {  // Scalars alone may be a scaled loss.
    result.key = fmt::format("{} {} {}", result.fault.site.module, op.base_name(),
                             result.fault.result.shape);
  }
  makers_.insert_or_assign(storage_key(output.tensor),
                           Maker{output.tensor.storage().getWeakStorageImpl(), results_.size()});
  results_.push_back(std::move(result));
}

std::optional<Fault> departure_of(const SampledOps& results, const SampledOps& exact) {
  const auto places = places_by_key(results);
  const auto exact_places = places_by_key(exact);
  std::vector<double> errors;
  std::vector<const SampledOp*> twins;
  for (const SampledOp& result : results) {
    const std::size_t place = errors.size();
    const SampledOp* twin = nullptr;
    const auto theirs = exact_places.find(result.key);
    // Where the runs differ in how often they call an op, there is no telling which call is which.
    if (theirs != exact_places.end() && theirs->second.size() == places.at(result.key).size()) {
      const std::vector<std::size_t>& ours = places.at(result.key);
      twin = &exact[theirs->second[std::ranges::lower_bound(ours, place) - ours.begin()]];
    }
    double inherited = 0;
    for (const std::size_t source : result.sources) inherited = std::max(inherited, errors[source]);
    twins.push_back(twin);
    errors.push_back(twin != nullptr ? relative_error(result.values, twin->values)
                                     : std::hypot(inherited, result.own_error.value_or(0)));
    if (errors[place] < far_error) continue;

    const std::size_t culprit = culprit_behind(results, place, errors);
    if (results[culprit].unit_roundoff == 0) {  // The runs differ for another reason.
      errors[place] = 0;
      continue;
    }
    Fault fault = results[culprit].fault;
    fault.showed_at = result.fault.site;
    fault.share = errors[place];
    if (twins[culprit] != nullptr) fault.reference = twins[culprit]->fault.result.range.largest();
    return fault;
  }
  return std::nullopt;
}

}  // namespace amp_regress
