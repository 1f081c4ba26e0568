#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace amp_regress {

using Properties = std::map<std::string, std::string>;

/// One optimiser step. The gradients are as backward left them, ahead of any guard, and their
/// sizes are given with the loss scale divided out.
struct StepRecord {
  double loss = 0;
  double grad_norm = 0;
  double grad_max = 0;
  std::vector<double> module_norms;  ///< In the order of Trace::modules.
  double loss_scale = 1;
  bool skipped = false;
  bool changed_weights = true;
  std::uint64_t digest = 0;  ///< Of the gradients' bits.
};

/// A cell's record. It ends early at an error, or after the first non-finite loss.
struct Trace {
  std::string id;
  Properties settings;
  Properties environment;
  std::vector<std::string> modules;  ///< The model's top-level modules that have parameters.
  std::vector<StepRecord> steps;
  std::optional<std::string> error;
  std::vector<std::string> unemulated_ops;
  std::uint64_t state_digest = 0;  ///< Of all that a checkpoint would hold after the last step.
};

/// Covers every step from the first.
std::uint64_t digest_of(const Trace& trace);

int skipped_steps(const Trace& trace);

std::optional<int> first_bad_loss_step(const Trace& trace);

/// The first non-finite gradients that backing off cannot excuse: at a loss scale of 1 or less, or
/// in a step that was taken anyway.
std::optional<int> first_bad_grad_step(const Trace& trace);

/// The numbers of a step that a tolerance applies to: loss, gradient norm, largest gradient, then
/// each module's norm.
std::vector<double> quantities_of(const StepRecord& step);
inline constexpr std::size_t first_module_quantity = 3;

}  // namespace amp_regress
