#include "harness/suite/run_job.h"

#include <fmt/format.h>

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <iostream>

#include "harness/diagnosis/explain.h"
#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/suite/cell_loop.h"
#include "harness/suite/cell_training.h"
#include "harness/suite/selection.h"

namespace amp_regress {
namespace {

Cell cell_of(const Job& job) {
  const bool emulated = job.cell.device.starts_with(emulated_prefix);
  return find_cell(job.cell.id(), emulated ? "auto" : fmt::format("cuda:{}", job.cuda_index));
}

// The data is drawn from the seed, so a resumed run needs the checkpoint's.
std::uint64_t seed_for_resuming(const Job& job, const Checkpoint& checkpoint, int steps) {
  const auto refuse = [&](std::string_view cause) {
    return InputError(fmt::format("{}: {}", checkpoint.file, cause));
  };
  const Trace& trace = checkpoint.trace;
  if (trace.id.empty()) throw refuse("a checkpoint from save_checkpoint, and not of a cell");
  if (!trace.id.starts_with(job.cell.scenario + '/')) {
    throw refuse(fmt::format("a checkpoint of {}, not of {}", trace.id, job.cell.scenario));
  }
  if (std::ssize(trace.steps) > steps) {
    throw refuse(
        fmt::format("already at step {}, past the {} steps to train; --steps counts from "
                    "the start of training",
                    trace.steps.size(), steps));
  }
  const std::string text = trace.settings.contains("seed") ? trace.settings.at("seed") : "";
  std::uint64_t seed = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), seed).ec != std::errc()) {
    throw refuse("its seed is missing");
  }
  if (job.seed && *job.seed != seed) {
    throw refuse(fmt::format("made with seed {}, not {}", seed, *job.seed));
  }
  return seed;
}

// The job's checkpoint, if it has one. It points into `stored`, and gives the plan its seed.
std::optional<Checkpoint> read_start(const Job& job, int steps, std::string& stored,
                                     TrainingPlan& plan) {
  if (job.resume_file.empty()) return std::nullopt;
  stored = read_file(job.resume_file, checkpoint_size_limit);
  Checkpoint start = parse_checkpoint(stored, job.resume_file);
  plan.seed = seed_for_resuming(job, start, steps);
  return start;
}

JobResult explain_cell(const Job& job, TrainingPlan plan) {
  const int steps = job.steps.value_or(plan.cell.scenario->steps);
  std::string stored;
  const std::optional<Checkpoint> start = read_start(job, steps, stored, plan);
  if (start && std::ssize(start->trace.steps) == steps) {
    throw InputError(fmt::format(
        "{}: already at step {}, so there is no step left to explain; give more --steps",
        job.resume_file, steps));
  }
  const auto show = [](const std::string& activity) {
    // On a terminal, this replaces the parent's progress line.
    std::cerr << (isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : "") << "explain: " << activity << '\n';
  };
  const Explanation explanation = explain(loop_of(plan, steps, start), {.on_progress = show});
  return {.explanation = job.verbose ? describe_in_detail(explanation) : describe(explanation),
          .explanation_json = explanation_json(explanation)};
}

struct Midpoint {
  int step = 0;
  std::optional<std::string> checkpoint;
};

void train(const Job& job, TrainingPlan plan, JobResult& result, Midpoint& midpoint) {
  const int steps = job.steps.value_or(plan.cell.scenario->steps);
  std::string stored;
  const std::optional<Checkpoint> start = read_start(job, steps, stored, plan);

  CellTraining training(std::move(plan));
  if (start) {
    result.warnings = training.resume(*start);
    if (training.has_ended()) {
      result.warnings.push_back(fmt::format(
          "{} was saved after the loss turned non-finite, so there is nothing to continue",
          job.resume_file));
    }
  }
  OpTrace ops;
  OpTrace* const wanted_ops = job.op_trace_file.empty() ? nullptr : &ops;
  if (job.round_trip) {
    midpoint.step = steps / 2;
    training.train_to(midpoint.step, wanted_ops);
    if (!training.has_ended()) midpoint.checkpoint = training.checkpoint();
  }
  training.train_to(steps, wanted_ops);
  result.trace = training.trace();

  if (wanted_ops != nullptr) write_file(job.op_trace_file, op_trace_text(ops));
  if (job.save_file.empty()) return;
  const auto checkpoint = training.checkpoint();
  if (!checkpoint) {
    result.failure = fmt::format("{} was not written, because training threw", job.save_file);
  } else if (training.has_ended() && std::filesystem::exists(job.save_file)) {
    result.failure = fmt::format(
        "{} was kept as it is, because a run whose loss is non-finite cannot be resumed",
        job.save_file);
  } else {
    write_file(job.save_file, *checkpoint);
  }
}

// A second trainer, built from nothing, continues from the checkpoint's bytes.
void round_trip(const TrainingPlan& plan, int steps, int steps_reached, Midpoint midpoint,
                JobResult& result) {
  if (!midpoint.checkpoint) {  // The run ended in its first half.
    midpoint.step = steps_reached / 2;
    CellTraining shorter(plan);
    shorter.train_to(midpoint.step);
    midpoint.checkpoint = shorter.checkpoint();
  }
  if (!midpoint.checkpoint) return;
  CellTraining resumed(plan);
  resumed.resume(parse_checkpoint(*midpoint.checkpoint, "the checkpoint in mid-run"));
  resumed.train_to(steps);
  result.resumed = resumed.trace();
  result.resumed_at = midpoint.step;
}

}  // namespace

JobResult run_job(const Job& job, const std::function<void()>& on_step) {
  try {
    const TrainingPlan plan{.cell = cell_of(job),
                            .seed = job.seed.value_or(default_seed),
                            .loss_scale = job.loss_scale,
                            .rounding_variant = job.rounding_variant,
                            .on_step = on_step};
    if (job.probe) return {.notes = plan.cell.scenario->probe(plan.cell)};
    if (job.explain) return explain_cell(job, plan);
    JobResult result;
    Midpoint midpoint;
    train(job, plan, result, midpoint);
    if (job.round_trip && result.trace) {
      round_trip(plan, job.steps.value_or(plan.cell.scenario->steps),
                 static_cast<int>(result.trace->steps.size()), std::move(midpoint), result);
    }
    return result;
  } catch (const InputError& error) {
    return {.failure = error.what(), .is_bad_input = true};
  } catch (const std::exception& error) {
    return {.failure = error.what()};
  }
}

}  // namespace amp_regress
