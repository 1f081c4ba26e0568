// What an error is measured on, and when it is large enough there to do harm.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include "harness/diagnosis/findings/finding.h"
#include "harness/diagnosis/shadow/blame.h"
#include "harness/diagnosis/shadow/twins.h"

namespace amp_regress {

/// A run is taken for inference from its first forward pass until its first backward pass. One that
/// calls no model, such as a solver, is setting up to its end.
enum class Stage : std::uint8_t { setting_up, inference, training };

/// Findings are listed in this order.
enum class Subject : std::uint8_t {
  feature,  ///< The column of a model's input that one cast blurs most.
  ratios,   ///< Of one op, whose two sides agree in fp32.
  gradients,
  changed_gradients,  ///< By code between the backward pass and the update.
  choices,            ///< Of one ranking.
  outputs,
  variation,     ///< Of one output, along its last axis.
  drift,         ///< Of frozen tensors.
  step_sizes,    ///< Of an optimiser whose state was cast.
  comparisons,   ///< Of one op, beside the count of its rarer answer.
  buckets,       ///< That one op finds for positions or data.
  integers,      ///< That one op rounds its input to.
  wraps,         ///< Of one cast, past the end of its integer type.
  margins,       ///< Of one subtraction, between two evaluations that have yet to move apart.
  results,       ///< Of one op after the model.
  bare_results,  ///< Of one op, in a run without a model.
  /// Those of inputs, and from `autograd.grad`. They stand in where no parameter gets one.
  other_gradients,
  module_gradients,
  decisions,  ///< The masks or signs of one op.
};

/// Where a subject counts.
enum class Counts : std::uint8_t {
  always,
  in_inference,
  without_model,
  if_used,  ///< In inference, and wherever a differentiated op depends on it.
};

/// Its limits are relative errors, by what has become of the blamed line's rounding on its way.
struct SubjectRule {
  static constexpr double never = std::numeric_limits<double>::infinity();

  std::string_view words;
  EffectOn on;
  Counts counts = Counts::always;
  double harmful_error = never;
  double if_magnified = never;
  double if_digits_were_lost = never;
};

const SubjectRule& rule_of(Subject subject);

/// One subject's error within one step. For choices of any kind, the sums are counts.
struct Deviation {
  Blame blame;
  std::array<double, version_count> left{};  ///< The error in each suspect's version.
  Blame scores;                              ///< Of a ranking: its error, beside their spread.
  bool is_trained_on = false;                ///< A differentiated op depends on its picks.
  bool is_evaluation = false;                ///< Such outputs count in a run that trains too.
  bool ranks_data = false;                   ///< No network has made its scores.
  bool is_in_module = false;                 ///< Outside one, inference only decodes its outputs.

  /// For another call of the same op.
  void add(const Deviation& other);
};

double relative_error_in(Subject subject, double error, double size);

/// Whether the shares of an error tell too little, so that only a test can place it. A late
/// rounding makes ties, which spoil many signs, and the two sides of a ratio have most roundings in
/// common.
inline bool needs_test(Subject subject) {
  return subject == Subject::decisions || subject == Subject::ratios;
}

/// Gives them all of the error, as the lines to test.
Blame of_lines_that_lost_digits(Blame blame, const CodePlaces& places);

/// `largest_size` is the subject's, over the steps so far.
bool is_harmful(Subject subject, const Deviation& deviation, double largest_size,
                const CodePlaces& places);

}  // namespace amp_regress
