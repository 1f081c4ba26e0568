// One entry for each FindingKind, in their order. The last takes its numbers from the shadow's.
#include <fmt/format.h>

#include <array>
#include <string>
#include <vector>

#include "harness/report/help/topics.h"
#include "harness/trace/shadow_thresholds.h"

namespace amp_regress {
namespace {

constexpr auto finding_table = std::to_array<HelpEntry>({
    {.name = "lost_gradients",
     .meaning =
         "Some weights get no gradient, or one that is far too small. There are four ways.\nA "
         "weight was cast under `no_grad` and autocast reuses that copy in training, or reuses a "
         "copy after the weight has changed (cause `autocast_cache`). The gradients are divided by "
         "the loss scale twice, by the scaler or by hand (`unscaled_twice`), or are clipped before "
         "they are unscaled (`changed_while_scaled`). Or half of a gradient's magnitude underflows "
         "in fp16, at a loss scale below 256 (`scale_too_low`).",
     .to_confirm = "Compare the named module's gradient norm with that of the same step in fp32.",
     .to_fix = "For the cache, pass `cache_enabled=False` to autocast. Call `scaler.unscale_` "
               "once, ahead of any clipping, with the optimiser that `scaler.step` gets. For "
               "underflow, use a `GradScaler`, or bf16."},
    {.name = "lost_updates",
     .meaning =
         "Half or more of what a step should have changed in a 16-bit tensor was rounded away, by "
         "magnitude. A bf16 weight near 0.05 ignores any update below 0.0001, and a weight of 1 "
         "any below 0.002.\nThe tensor is any that outlives the step, such as weights, an EMA, "
         "moments or a counter, whether it is changed in place, copied back or replaced. Batch "
         "norm's statistics count when half of them are stuck a tenth of a deviation away. An "
         "average that decays and then adds is judged by the two together. One that gives its "
         "input a weight of 0.05 or more never counts, because it follows its input to within 8%.",
     .to_confirm = "Copy the tensor, take one step, and print `(tensor != copy).float().mean()`.",
     .to_fix = "Keep the tensor in fp32. For weights, that means loading the model in fp32 and "
               "using autocast. Or use an optimiser with stochastic rounding or Kahan summation."},
    {.name = "flushed_values",
     .meaning =
         "A cast to fp8 turns half of a tensor's values to zero, and a fifth of the average row "
         "or column. An outlier has set the scale, or the scale is too low. The small entries "
         "of a softmax, and of its gradient, do not count.",
     .to_confirm = "Compare `count_nonzero()` before and after the cast.",
     .to_fix = "Give each row or block a scale of its own, or keep the layer in bf16."},
    {.name = "clipped_values",
     .meaning =
         "Scaled values pass an fp8 format's limit and are saturated, by the cast or by a clamp "
         "to that limit just ahead of it. That changes the tensor by 10% again and again, or by "
         "50% in one forward pass.",
     .to_confirm = "Print `(x * scale).abs().max()`. The limit is 448 in e4m3, and 57,344 in e5m2.",
     .to_fix = "Take the scale from the tensor that is being cast, or keep the layer in bf16."},
    {.name = "merged_values",
     .meaning =
         "Values that have to stay apart were rounded together. bf16 holds whole numbers only up "
         "to 256, and fp16 up to 2,048.\nIt is a finding when distinct whole numbers or evenly "
         "spaced values become equal, unless they only divide or are only looked up, and when an "
         "id changes ahead of a test for equality. An input such as a latitude counts if its "
         "rounding is a tenth of what tells examples apart. It is also one when the format's "
         "neighbouring values are half a radian apart at `sin` or `cos`, half a pixel at "
         "`grid_sample`, or over one and a half where they are turned into integers.",
     .to_confirm = "Compare `x.unique().numel()` before and after the named line.",
     .to_fix = "Keep positions, timesteps, indices and coordinates in fp32, or as integers, until "
               "they have been embedded."},
    {.name = "disagreement",
     .meaning = "One quantity is computed twice, in different precisions, and the two are "
                "subtracted or divided. The usual case is a PPO ratio whose rollout and update "
                "differ in precision.\nTwo tensors count as one quantity when they lie within 4% "
                "of their spread, or within twice their rounding. A gap under 0.1% of the spread "
                "counts as agreement. Values from before the step, such as stored reference "
                "log-probabilities, count only in the first step and ahead of an exponential.",
     .to_confirm =
         "Print the ratio or the difference before the first update. It should be exactly 1 or 0.",
     .to_fix = "Compute both sides in the same precision, best in fp32."},
    {.name = "cancellation",
     .meaning =
         "A 16-bit result is rounded, and a later op keeps only a small difference of it, so the "
         "rounding is a tenth or more of what is left. That op may be a subtraction, a regression "
         "loss, a softmax, a variance, a layer norm or a ranking. Examples are summed "
         "log-probabilities in DPO, cosines near 1, and a variance computed as E[x²] - E[x]².\nThe "
         "finding names the op that rounded, and its text names the op that suffers. Ahead of an "
         "exponential, the error also has to reach 0.004 nats. Ahead of a root, a logarithm or a "
         "division, as in `log(1 - p)`, it is enough that a fifth of the values suffer. The "
         "finding "
         "is dropped if the fp32 shadow measures that nothing gains from its line being exact.",
     .to_confirm = "Compute the difference from fp32 inputs too, and compare the two.",
     .to_fix = "Compute everything from the first op to the second in fp32, with autocast off."},
    {.name = "long_sums",
     .meaning = "A sum of 16 or more terms is kept in 16 bits, and ends 2% or more from the exact "
                "sum. A sum of whole numbers is a count, and has to be exact. It may be a loop of "
                "additions, gradient accumulation, or one op such as `index_add`. The gradient of "
                "a weight that autocast casts once and a loop uses many times may be off by 10%.\n"
                "In fp8, it is a product that `use_fast_accum=True` changes by 4% or more.",
     .to_confirm = "Add the same terms in fp32, and compare.",
     .to_fix = "Keep the running sum in fp32, and cast it once it is complete."},
    {.name = "lost_constants",
     .meaning =
         "A constant has no effect in 16 bits. A decay leaves a state as it was, as with `w.mul_(1 "
         "- lr * wd)` or Adam's `beta2=0.999` on bf16 moments. An eps or a clamp's bound rounds to "
         "0 or 1 and a result sits there, as with `clamp(max=1 - 1e-5)`. Or a constant just below "
         "1 rounds to 1, as a discount or the start of a noise schedule does, or a tiny one to 0.",
     .to_confirm = "Try it on one value: `torch.ones(1, dtype=torch.bfloat16) * 0.999` is still 1.",
     .to_fix = "Apply the constant in fp32, or choose one that the format can hold."},
});

std::string meaning_of_rounding_error() {
  using namespace thresholds;
  return fmt::format(
      "The fp32 shadow has measured a large error, and at most {} lines make most of it. Where the "
      "error grew in a way that another kind describes, the finding has that kind's name "
      "instead.\nAn error is large at {:g}% of the gradients, at their largest so far. In "
      "inference, it is large at {:g}% of an output, or {:g}% of that output's variation along its "
      "last axis. If one op has multiplied the lines' error by {:g}, then {:g}% of the gradients "
      "or "
      "of an output is enough, and so are wrong answers of a comparison that reach {:g}% of its "
      "rarer answer.\nA ranking such as `topk` counts once {:g}% of its picks differ from fp32's, "
      "and "
      "its scores' error is {:g}% of their spread. With {:g}% wrong it always counts, also after "
      "the model. `bucketize` counts if {:g}% of positions or data land in another bucket. A "
      "frozen tensor counts if writes that cancel in "
      "fp32 have changed it.\nWith the named lines in fp32, at most {:g}% of the error may be "
      "left. Rounding to fp8 is not blamed.",
      most_culprits, 100 * harmful_gradient_error, 100 * harmful_output_error,
      100 * harmful_variation_error, harmful_gain, 100 * harmful_magnified_error,
      100 * harmful_comparison_error, 100 * harmful_choice_error, 100 * harmful_score_noise,
      100 * broken_choice_error, 100 * harmful_bucket_error, 100 * left_by_a_cure);
}

}  // namespace

std::span<const HelpEntry> finding_entries() {
  static const std::string meaning = meaning_of_rounding_error();
  static const std::vector<HelpEntry> entries = [] {
    std::vector<HelpEntry> all(finding_table.begin(), finding_table.end());
    all.push_back({.name = "rounding_error",
                   .meaning = meaning,
                   .to_confirm = "Run the named line in fp32, and compare the two runs' results.",
                   .to_fix = "Compute that line in fp32, with autocast and TF32 off. Merge an "
                             "adapter into a copy of the weights."});
    return all;
  }();
  return entries;
}

}  // namespace amp_regress
