#include "harness/suite/scenario.h"

#include <fmt/format.h>

#include <algorithm>

#include "harness/io/input_error.h"
#include "harness/io/names.h"

namespace amp_regress {
namespace {

std::vector<Scenario>& registry() {
  static std::vector<Scenario> scenarios;
  return scenarios;
}

template <typename T>
bool has_repeats(const std::vector<T>& values) {
  return std::ranges::any_of(values,
                             [&](const T& value) { return std::ranges::count(values, value) > 1; });
}

void check(const Scenario& scenario) {
  const auto require = [&](bool holds, std::string_view need) {
    if (!holds) throw InputError(fmt::format("scenario \"{}\" needs {}", scenario.name, need));
  };
  require(is_plain_name(scenario.name), "a name of a-z, 0-9 and _");
  require(std::ranges::count(registry(), scenario.name, &Scenario::name) == 1, "a name of its own");
  require(scenario.steps > 0 && scenario.task && scenario.expect,
          "steps, a task and an expectation");
  require(std::ranges::count(scenario.precisions, Precision::fp32) > 0 &&
              std::ranges::count(scenario.guards, none) > 0 &&
              std::ranges::count(scenario.scalers, Scaler::off) > 0,
          "fp32, none and off among its settings, for its control");
  require(!has_repeats(scenario.precisions) && !has_repeats(scenario.guards) &&
              !has_repeats(scenario.scalers) && !has_repeats(scenario.gpus),
          "each GPU, precision, guard and scaler listed only once");
  for (const Guard& guard : scenario.guards) {
    require(is_plain_name(guard.name),
            fmt::format("a guard name of a-z, 0-9 and _, not \"{}\"", guard.name));
  }
  for (const std::string& gpu : scenario.gpus) {
    require(find_profile(gpu) != nullptr,
            fmt::format("a GPU that can be emulated, not \"{}\"", gpu));
  }
}

}  // namespace

CellName Cell::name() const {
  return {.scenario = scenario->name,
          .device = gpu.id,
          .precision = precision,
          .guard = guard.name,
          .scaler = scaler};
}

Precision Cell::effective_precision() const {
  return guard.precision ? guard.precision(precision, gpu) : precision;
}

bool is_crossed_in_full(const Scenario& scenario, Precision precision) {
  return precision != Precision::tf32 ||
         std::ranges::none_of(scenario.precisions, [](Precision other) {
           return other == Precision::bf16 || other == Precision::fp16;
         });
}

std::string departure_from_report(const Cell& cell, const Trace& trace) {
  const Scenario& scenario = *cell.scenario;
  if (const auto step = first_bad_loss_step(trace); step && *step < scenario.sound_steps) {
    return fmt::format(
        "the loss is non-finite at step {}, but the report's failure comes after {} or more sound "
        "steps",
        *step, scenario.sound_steps);
  }
  if (!trace.error || scenario.expect(cell) != Outcome::error) return "";
  if (scenario.expected_error.empty()) {
    return fmt::format("the scenario expects an error, but has no expected_error to tell it by: {}",
                       *trace.error);
  }
  if (trace.error->find(scenario.expected_error) != std::string::npos) return "";
  return fmt::format("expected an error that says \"{}\", got: {}", scenario.expected_error,
                     *trace.error);
}

RegisteredScenario::RegisteredScenario(Scenario scenario) {
  const auto place = std::ranges::upper_bound(registry(), scenario.name, {}, &Scenario::name);
  registry().insert(place, std::move(scenario));
}

std::span<const Scenario> registered_scenarios() {
  std::ranges::for_each(registry(), check);
  return registry();
}

}  // namespace amp_regress
