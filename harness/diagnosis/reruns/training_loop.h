// What `explain` needs of a training loop: that it can be run again, with something changed.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/observed/site_tracker.h"
#include "harness/diagnosis/reruns/patch.h"
#include "harness/diagnosis/watch/watch.h"
#include "harness/gpu/gpu.h"
#include "harness/trace/cell_name.h"
#include "harness/trace/divergence.h"
#include "harness/trace/trace.h"
#include "harness/training/state.h"

namespace amp_regress {

/// How to run the loop. `TrainingLoop::settings` is the run to explain, and each trial alters a
/// copy.
struct Settings {
  Gpu gpu;
  Precision precision = Precision::fp32;
  Scaler scaler = Scaler::off;
  /// With a fixed scaler: this scale in place of the loop's own, and divided out before the update.
  std::optional<double> loss_scale;
  /// Each runs with autocast and TF32 off, and with its floating-point inputs cast to fp32.
  std::vector<std::string> fp32_modules;
  std::string remedy;  ///< One of `TrainingLoop::remedies`, or empty.
  /// The run that the others are measured against: fp32 without a scaler, or any workaround.
  bool is_control = false;
  int patch = 0;  ///< Unless it is 0, the loop runs with the text of this one of its patches.
  /// Unless it is 0, the trained weights each start up to one bf16 rounding away, by this seed.
  int weights_seed = 0;
  /// In an fp8 run: each multiplies in bf16 instead, forward and backward.
  std::vector<std::string> bf16_modules;
};

/// One run of the loop, from the same state, data and random numbers as every other. Only one lives
/// at a time, so it may hold an Emulation.
class Run {
 public:
  virtual ~Run() = default;

  /// Trains one step, and adds it to the trace. An exception from the loop becomes the trace's
  /// error. A `watch` has to hear of module calls, and `explain` tells it all else but the loss
  /// scale, which is `loss_scale()`.
  virtual void step(Watch* watch) = 0;

  /// The scale that the next step will use, as the training script would log it.
  [[nodiscard]] virtual double loss_scale() const = 0;

  /// The steps so far. It is asked for after every step, so it should not be rebuilt each time.
  [[nodiscard]] virtual const Trace& trace() const = 0;

  /// The live tensors, named as for Watch::name_tensors.
  [[nodiscard]] virtual State state() const = 0;
};

/// What came of one run.
struct Trial {
  Trace trace;                 ///< It ends where it broke down.
  bool broke_down = false;     ///< By its trace, or by a fault if it was watched.
  std::optional<Fault> fault;  ///< This and the rest are only known if it was watched.
  std::vector<ModuleWork> modules;
  std::vector<Finding> findings;
  Measured measured;
};

/// A change to the loop itself that its author offers as a possible fix.
struct Remedy {
  std::string name;
  std::string change;    ///< In words.
  std::string pytorch;   ///< The lines that apply it.
  std::string only_for;  ///< The name of the one cause that it is tried for; empty for any.
};

/// The failure that a replay should come to.
struct RecordedFailure {
  std::string text;  ///< To follow "the recording shows".
  int steps = 0;     ///< Those that were recorded. Later ones have other batches.
};

struct TrainingLoop {
  std::string id;  ///< For the heading, and for explain.json.
  Settings settings;
  int steps = 0;  ///< To train in each run.
  /// If it is set, nobody has asked for `steps`, and a fix is tried for as long as the failure
  /// needs, up to this.
  std::optional<int> most_steps;
  bool is_training = true;  ///< Else each step is a forward pass.
  /// The number of the first step, where a run starts from a checkpoint or a recording.
  int first_step = 0;
  std::optional<RecordedFailure> recorded_failure;
  std::vector<Remedy> remedies;
  bool has_16_bit_weights = false;
  bool casts_by_hand = false;  ///< It computes in 16 bits without autocast.
  Divergence divergence;
  bool measures_divergence = false;  ///< Against other sound runs, and not by that bound.
  WatchOptions watch_options;
  /// May return null for settings that this loop cannot take, and those are then not tried.
  std::function<std::unique_ptr<Run>(const Settings&)> new_run;
  /// In place of `new_run`, for a script, which runs in a process of its own and cannot be stepped.
  std::function<std::optional<Trial>(const Settings&, int steps, bool is_watched)> run_whole;
  /// Patches that may do what is wished, likeliest first. Null for a loop that has no source.
  std::function<std::vector<Patch>(const Wish&)> propose;
};

}  // namespace amp_regress
