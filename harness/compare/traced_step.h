// One step of a user's run, as `check --trace-ops` stores it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "harness/compare/sketch.h"

namespace amp_regress {

/// Stored by number, so new ones go last.
enum class ProbeKind : std::uint8_t {
  weight,           ///< As the step begins. A step only stores those that have changed.
  buffer,           ///< Likewise.
  optimizer_state,  ///< Of all parameters together, under a key such as exp_avg.
  input,            ///< Of an outermost module, and computed by no module.
  draw,             ///< The result of a random op, or its mask.
  forward_op,
  output,  ///< Of a module.
  loss,
  backward_op,
  gradient,          ///< As backward hands it to its parameter, without the loss scale.
  applied_gradient,  ///< As the optimiser finds it: reduced over ranks, unscaled and clipped.
  update,            ///< What the step has added to a weight.
};
inline constexpr int probe_kind_count = static_cast<int>(ProbeKind::update) + 1;

/// Text that lives as long as the process. A run repeats a few thousand names in every step.
std::string_view lasting_text(std::string_view text);

/// Where a probe was taken. All texts are lasting.
struct ProbeSite {
  /// A module's path or a tensor's name, after its model's: "model.layers.0.weight".
  std::string_view name;
  std::string_view op;         ///< For an update, the optimiser's class.
  std::string_view arguments;  ///< The op's plain arguments, or the optimiser's settings.
  std::string_view file;
  int line = 0;
  std::string_view code;  ///< The text of that line.
};

/// A tensor at one place in a step. It adds up the step's micro-batches.
struct Probe {
  ProbeKind kind = ProbeKind::output;
  ProbeSite site;
  int turn = 0;                ///< Tells apart the calls at one site within a forward pass.
  bool is_evaluation = false;  ///< Its outermost module was called without gradients.
  bool is_outermost = false;   ///< An output of such a module.
  /// A lapse is an op that lost its twin, or made a choice that fp32 would not. They are numbered
  /// from 1 in each micro-batch, and this is the latest that the tensor depends on.
  int lapses = 0;
  Sketch sketch;
  /// For a gradient: the relative error that its twin has from taking the real ReLU masks.
  double mask_error = 0;
  std::vector<int> sources;  ///< The probes of this step that it was computed from.
  /// For an update: its lengths along the applied gradient and along the weight.
  double along_gradient = 0;
  double along_weight = 0;
};

struct TracedStep {
  bool trains = false;
  bool is_skipped = false;
  bool begins_process = false;
  /// In a golden, where most probes of later steps are left out.
  bool is_thinned = false;
  /// It read 16-bit values that were rounded out of the shadow's sight.
  bool has_rounded_source = false;
  /// It read what the model had computed in an earlier step, such as a hidden state or a cache.
  bool has_carried_values = false;
  int fraction_bits = 23;  ///< Of its coarsest arithmetic.
  double loss = 0;
  double gradient_norm = 0;
  /// The relative error that the twins have from choices such as a router's. Near ties count too,
  /// since two runs in fp32 may break those differently.
  double choice_error = 0;
  /// The largest of its gradients'.
  double mask_error = 0;
  bool has_swayed_choice = false;  ///< Rounding may have changed a choice, or a sample.
  std::uint64_t bits = 0;          ///< A digest of its weights, gradients, loss and outputs.
  /// Such as the loss scale, and digests of the random generators. See `step_facts`.
  std::map<std::string, double, std::less<>> facts;
  std::vector<Probe> probes;  ///< In the order in which they were first taken.
};

namespace step_facts {
inline constexpr std::string_view loss_scale = "loss scale";
inline constexpr std::string_view growth_tracker = "growth tracker";
inline constexpr std::string_view norm_before_clipping = "norm before clipping";
/// One rounding in the coarsest format that the optimiser keeps its state in.
inline constexpr std::string_view state_rounding = "state rounding";
/// What the name of each generator's digest ends with.
inline constexpr std::string_view generator = " generator";
}  // namespace step_facts

/// Whether two probes are of one place. That holds for the ranks of a job, which run the same code.
std::uint64_t identity_of(const Probe& probe);

/// One step from those of a job's ranks, as if a single process had taken all their batches.
TracedStep merged_ranks(std::vector<TracedStep> ranks);

/// Keeps the probes that are flagged. What was computed from one of the others loses that source.
void keep_probes(TracedStep& step, const std::vector<bool>& keeps);

}  // namespace amp_regress
