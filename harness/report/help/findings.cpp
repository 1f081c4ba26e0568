// One entry for each FindingKind, in their order. A name in braces stands for a threshold.
#include <fmt/args.h>
#include <fmt/format.h>

#include <array>
#include <string>
#include <utility>

#include "harness/report/help/topics.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr auto finding_table = std::to_array<HelpEntry>({
    {.name = "lost_gradients",
     .meaning =
         "Some weights get no gradient, or one that is far too small. There are five ways.\nA "
         "weight was cast under `no_grad` and autocast reuses that copy in training, or reuses a "
         "copy after the weight has changed (cause `autocast_cache`). The gradients are divided by "
         "the loss scale twice, by the scaler or by hand (`unscaled_twice`), or are clipped before "
         "they are unscaled (`changed_while_scaled`). An overflow is not cleared after its skipped "
         "step (`gradients_not_cleared`). Or {ruinous_flush} of a gradient's magnitude "
         "underflows in fp16, at a loss scale below {ample_scale} (`scale_too_low`).",
     .to_confirm = "Compare the named module's gradient norm with that of the same step in fp32.",
     .to_fix = "For the cache, pass `cache_enabled=False` to autocast. Call `scaler.unscale_` "
               "once, ahead of any clipping, with the optimiser that `scaler.step` gets. For "
               "underflow, use a `GradScaler`, or bf16."},
    {.name = "lost_updates",
     .meaning = "At least {update_loss} of what a step should have changed in a 16-bit tensor was "
                "rounded away, by magnitude. A bf16 weight near 0.05 ignores any update below "
                "0.0001, and a weight of 1 any below 0.002.\nThe tensor is any that outlives the "
                "step, such as weights, an EMA, moments or a counter, whether it is changed in "
                "place, copied back or replaced. Batch norm's statistics count when half of them "
                "are stuck a tenth of a deviation away. An average that decays and then adds is "
                "judged by the two together. One that gives its input a weight of {brisk_average} "
                "or more never counts, because it follows its input to within 8%. Nor does a "
                "bias whose updates are under {negligible} of the step's largest.",
     .to_confirm = "Copy the tensor, take one step, and print `(tensor != copy).float().mean()`.",
     .to_fix = "Keep the tensor in fp32. For weights, that means loading the model in fp32 and "
               "using autocast. Or use an optimiser with stochastic rounding or Kahan summation."},
    {.name = "flushed_values",
     .meaning =
         "A cast to fp8 turns {flushed_count} of a tensor's values to zero, and {flushed_size} of "
         "the average row or column. An outlier has set the scale, or the scale is too low. The "
         "small entries of a softmax, and of its gradient, do not count.",
     .to_confirm = "Compare `count_nonzero()` before and after the cast.",
     .to_fix = "Give each row or block a scale of its own, or keep the layer in bf16."},
    {.name = "clipped_values",
     .meaning = "Scaled values pass an fp8 format's limit and are saturated, by the cast or by a "
                "clamp to that limit just ahead of it. That changes the tensor by {clip} again and "
                "again, or by {ruinous_clip} in one forward pass.",
     .to_confirm = "Print `(x * scale).abs().max()`. The limit is 448 in e4m3, and 57,344 in e5m2.",
     .to_fix = "Take the scale from the tensor that is being cast, or keep the layer in bf16."},
    {.name = "merged_values",
     .meaning = "Values that have to stay apart were rounded together. bf16 holds whole numbers "
                "only up to 256, and fp16 up to 2,048.\nIt is a finding when distinct whole "
                "numbers or evenly spaced values become equal, unless they only divide or are only "
                "looked up, or the fp32 shadow measures that the line is harmless. A column of a "
                "model's input, such as a latitude, counts if its rounding is {feature} of its "
                "spread. So do indices, and the buckets of positions or data, if {buckets} of them "
                "differ from fp32's. Lost digits ahead of `sin`, `cos` or `grid_sample` have this "
                "name too, and are judged as a `cancellation` is.",
     .to_confirm = "Compare `x.unique().numel()` before and after the named line.",
     .to_fix = "Keep positions, timesteps, indices and coordinates in fp32, or as integers, until "
               "they have been embedded."},
    {.name = "disagreement",
     .meaning = "One quantity is computed twice, in different precisions, and the ratio of the two "
                "is taken, by a division or as the exponential of a difference. The usual case is "
                "PPO with a rollout and an update that differ in precision.\nIt is a finding if "
                "the first such ratio is 1 in the fp32 shadow, and in the real run is {ratio} off "
                "or makes most of the gradients' error.",
     .to_confirm =
         "Print the ratio or the difference before the first update. It should be exactly 1 or 0.",
     .to_fix = "Compute both sides in the same precision, best in fp32."},
    {.name = "cancellation",
     .meaning =
         "A 16-bit result is rounded, and a later op keeps only a small difference of it. That op "
         "may be a subtraction, a regression loss, a softmax, a logarithm, a layer norm or a "
         "ranking. Examples are summed log-probabilities in DPO, cosines near 1, and a variance "
         "computed as E[x²] - E[x]².\nThe finding names the line that rounded, and its text names "
         "the op that suffers. A line has lost digits if the fp32 shadow measures that its "
         "rounding makes up {lost_digits} of a later value. Layers and residual connections do not "
         "count. It is a finding if such lines make most of an error of {from_lost_digits} in the "
         "gradients or outputs, of {magnified} in one module's gradients, or of {lost_digits} in a "
         "result outside any model, or if they change a ranking's picks. Sums that still equal "
         "their "
         "reference's count once they are {margin} nats off.",
     .to_confirm = "Compute the difference from fp32 inputs too, and compare the two.",
     .to_fix = "Compute everything from the first op to the second in fp32, with autocast off."},
    {.name = "long_sums",
     .meaning = "A sum of {terms} or more terms is kept in 16 bits, and ends {sum} or more from "
                "the exact sum. A sum of whole numbers is a count, and has to be exact. It may be "
                "a loop of additions, gradient accumulation, or one op such as `index_add`. The "
                "gradient of a weight that autocast casts once and a loop uses many times may be "
                "off by {shared_cast}.\nIn fp8, it is a product that `use_fast_accum=True` changes "
                "by {fast_sum} or more.",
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
    {.name = "rounding_error",
     .meaning =
         "The fp32 shadow has measured a large error, and at most {culprits} lines make most of "
         "it. Where the error grew in a way that another kind describes, the finding has that "
         "kind's name instead.\nAn error is large at {gradients} of the gradients, at their "
         "largest so far. In inference, it is large at {outputs} of an output, or {variation} of "
         "that output's variation along its last axis. If one op has multiplied the lines' error "
         "by {gain}, then {magnified} of the gradients or of an output is enough, and so are wrong "
         "answers of a comparison that reach {comparisons} of its rarer answer. So are {roundings} "
         "roundings' worth, if {overwhelming} of that comes from lines that are no layers.\nA "
         "ranking such as `topk` counts once {choices} of its picks differ from fp32's, and its "
         "scores' error is {score_noise} of their spread. With {broken_choices} wrong it always "
         "counts, also after the model. A frozen tensor counts if writes that cancel in fp32 have "
         "changed it, and a cast of an optimiser's state if it leaves the step sizes {gradients} "
         "off. So does a rounding that takes pixels or samples past the end of their integer type. "
         "Where the code takes bf16's `finfo().eps`, the shadow takes fp32's.\nWith the named "
         "lines in fp32, at most {left} of the error may be left, unless the "
         "gradients are {ruinous} off and no layer is most to blame. Rounding to fp8 is not "
         "blamed.",
     .to_confirm = "Run the named line in fp32, and compare the two runs' results.",
     .to_fix = "Compute that line in fp32, with autocast and TF32 off. Merge an adapter into a "
               "copy of the weights."},
});

std::string with_thresholds(std::string_view text) {
  using namespace thresholds;
  fmt::dynamic_format_arg_store<fmt::format_context> values;
  using Named = std::initializer_list<std::pair<const char*, double>>;
  for (const auto& [name, share] : Named{{"ruinous_flush", ruinous_flush},
                                         {"update_loss", harmful_update_loss},
                                         {"negligible", negligible_update},
                                         {"flushed_count", harmful_flushed_count},
                                         {"flushed_size", harmful_flushed_size},
                                         {"clip", harmful_clip},
                                         {"ruinous_clip", ruinous_clip},
                                         {"feature", harmful_feature_error},
                                         {"buckets", harmful_bucket_error},
                                         {"lost_digits", lost_digits},
                                         {"from_lost_digits", harmful_error_from_lost_digits},
                                         {"magnified", harmful_magnified_error},
                                         {"sum", harmful_sum_error},
                                         {"shared_cast", harmful_error_of_shared_cast},
                                         {"fast_sum", harmful_accumulation_error},
                                         {"gradients", harmful_gradient_error},
                                         {"outputs", harmful_output_error},
                                         {"variation", harmful_variation_error},
                                         {"comparisons", harmful_comparison_error},
                                         {"choices", harmful_choice_error},
                                         {"score_noise", harmful_score_noise},
                                         {"broken_choices", broken_choice_error},
                                         {"ratio", harmful_ratio_error},
                                         {"overwhelming", overwhelming_share},
                                         {"ruinous", ruinous_gradient_error},
                                         {"left", left_by_a_cure}}) {
    values.push_back(fmt::arg(name, fmt::format("{:g}%", 100 * share)));
  }
  for (const auto& [name, number] : Named{{"ample_scale", ample_scale},
                                          {"brisk_average", brisk_average},
                                          {"margin", harmful_margin_error},
                                          {"terms", fewest_terms},
                                          {"culprits", most_culprits},
                                          {"roundings", overwhelming_roundings},
                                          {"gain", harmful_gain}}) {
    values.push_back(fmt::arg(name, fmt::format("{:g}", number)));
  }
  return fmt::vformat(text, values);
}

}  // namespace

std::span<const HelpEntry> finding_entries() {
  static std::array<std::string, finding_table.size()> meanings;
  static const auto entries = [] {
    auto all = finding_table;
    for (std::size_t i = 0; i < all.size(); ++i) {
      all[i].meaning = meanings[i] = with_thresholds(all[i].meaning);
    }
    return all;
  }();
  return entries;
}

}  // namespace amp_regress
