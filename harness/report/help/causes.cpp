// One entry for each Cause, in about the order in which causes/diagnose.cpp tries them.
#include <array>

#include "harness/report/help/topics.h"

namespace amp_regress {
namespace {

constexpr auto cause_table = std::to_array<HelpEntry>({
    {.name = "nonfinite_input",
     .meaning = "A batch held an infinity or a NaN before the model computed anything.",
     .to_confirm = "Assert `torch.isfinite(x).all()` on each batch as it leaves the loader.",
     .to_fix = "Repair or drop the sample. Look at what prepares the data: a division by a zero "
               "deviation, a log of zero, or a cast to fp16."},
    {.name = "nonfinite_state",
     .meaning = "A weight, a buffer or the optimiser's state was not finite when the run began, so "
                "the fault happened earlier.",
     .to_confirm = "Test each tensor of the checkpoint with `torch.isfinite`. The answer names the "
                   "first bad one.",
     .to_fix = "Start from an earlier checkpoint, and check the run from there. `Recorder(..., "
               "rewind=N)` keeps the steps ahead of a failure."},
    {.name = "fp16_parameters",
     .meaning = "Trainable parameters are stored in fp16, and `GradScaler` refuses to unscale "
                "their gradients.",
     .to_confirm = "Print the dtype of each parameter that requires a gradient, just before the "
                   "step that raises.",
     .to_fix = "Keep trainable parameters in fp32, and let autocast cast them. Look for a "
               "`.half()` or a `.to(dtype)`, also in validation code."},
    {.name = "scaler_misused",
     .meaning =
         "`GradScaler` raised an error because `scaler.step()` or `scaler.update()` was left out.",
     .to_confirm =
         "Follow one step through your loop, including every `continue` and early return.",
     .to_fix = "Call `scaler.scale(loss).backward()`, `scaler.step(optimizer)` and "
               "`scaler.update()`, in that order, in every step."},
    {.name = "unscaled_twice",
     .meaning = "The gradients are divided by the loss scale twice in one step. Either the scaler "
                "raises an error, or the updates are thousands of times too small.",
     .to_confirm = "Print the gradient norm that reaches the optimiser, with the scaler and "
                   "without. The two should agree.",
     .to_fix = "Unscale once, after the last micro-batch. Give `scaler.unscale_` and `scaler.step` "
               "the same optimiser object, and not a wrapper to one of them."},
    {.name = "autocast_cache",
     .meaning = "Autocast reuses its 16-bit copy of a weight until the outermost autocast region "
                "ends. A copy that was made under `no_grad` passes no gradient back, and one that "
                "was made before an update is stale.",
     .to_confirm = "After `backward()`, list the trainable parameters whose `.grad` is `None`.",
     .to_fix = "Pass `cache_enabled=False` to autocast, or leave the autocast region after each "
               "forward pass."},
    {.name = "compiled_code",
     .meaning = "The run fails only under `torch.compile`. Its fused kernels compute in fp32 and "
                "drop the casts between their ops, so code that relies on a rounding, such as "
                "Kahan summation, computes something else.",
     .to_confirm = "Run with `TORCHINDUCTOR_EMULATE_PRECISION_CASTS=1`, or without compiling.",
     .to_fix = "Set `torch._inductor.config.emulate_precision_casts = True`, or put "
               "`@torch.compiler.disable` on the function that needs its roundings."},
    {.name = "scaled_twice",
     .meaning = "The loss is multiplied by two loss scales, and only one is divided out. Even in "
                "fp32, the gradients are larger than they are without a scaler.",
     .to_confirm = "Look for your own `scaler.scale(loss)` inside a framework that scales too, as "
                   "`accelerator.backward` does.",
     .to_fix = "Keep one scaler. Under a framework, remove yours."},
    {.name = "exception",
     .meaning = "The training code raised an exception, and no infinity or NaN led to it.",
     .to_confirm = "Read the exception and its line in the answer, which also says whether fp32 "
                   "raises the same.",
     .to_fix = "If fp32 raises too, it is an ordinary bug. If not, the code probably mixes dtypes "
               "outside autocast, or calls an op that does not take 16 bits."},
    {.name = "fails_in_fp32_too",
     .meaning = "The same loop fails in fp32 without a scaler, so mixed precision is not the "
                "cause. An fp32 run that merely raises an exception proves nothing, and the answer "
                "then says that no loss was compared.",
     .to_confirm = "Train for the same steps with autocast and the scaler off.",
     .to_fix = "Start at the op that the answer names. Look for a learning rate that is too high, "
               "a log or a root of zero, or a bad label."},
    {.name = "poisoned_buffers",
     .meaning = "An overflow reached a buffer, such as batch norm's running statistics. The scaler "
                "skipped the step, which protects the parameters but not the buffers. Training "
                "looks fine, and evaluation gives NaN.",
     .to_confirm = "Test each of `model.buffers()` with `torch.isfinite` after a skipped step.",
     .to_fix = "Remove the overflow, or copy the buffers before each step and restore them when it "
               "is skipped."},
    {.name = "gradients_not_cleared",
     .meaning = "Nothing overflows any more, yet every step is skipped, because an earlier step's "
                "infinities are still in `.grad`.",
     .to_confirm = "Print a gradient just before the forward pass that follows a skipped step.",
     .to_fix = "Call `optimizer.zero_grad()` in every step, also in a skipped one."},
    {.name = "overflow_hidden",
     .meaning = "The gradients overflowed, and an op such as `nan_to_num` or `clamp` made them "
                "finite before the scaler looked. The step was taken with wrong gradients, and the "
                "scale never backed off.",
     .to_confirm =
         "Log `scaler.get_scale()`. It never falls, although the answer shows an overflow.",
     .to_fix = "Remove that op, or run it after `scaler.unscale_(optimizer)`."},
    {.name = "scaler_backing_off",
     .meaning =
         "Nothing is wrong yet. A dynamic scaler starts high, and skips steps while it halves its "
         "scale. It has skipped every step so far, and the gradients fit at a scale of 1.",
     .to_confirm = "Log `scaler.get_scale()`. It should stop falling within about 16 steps.",
     .to_fix = "Run more steps, or give `GradScaler` a lower `init_scale`."},
    {.name = "scale_too_high",
     .meaning = "The gradients overflow fp16 at this loss scale, and a rerun at a scale of 1 gets "
                "past the same step.",
     .to_confirm = "Rerun with a much lower scale. The failure should come later, or not at all.",
     .to_fix = "Use a dynamic `GradScaler`, which follows the gradients as they grow. The answer "
               "also gives the range of fixed scales that worked."},
    {.name = "gradients_too_large",
     .meaning = "The gradients overflow fp16 even at a loss scale of 1, so no scaler can help.",
     .to_confirm = "Log `scaler.get_scale()`, which falls to 1 and below. In fp32, the named "
                   "module has a gradient above 65,504.",
     .to_fix = "Run the named modules in fp32, or use bf16. Look for a normalisation whose input "
               "has almost no variance."},
    {.name = "running_sum_overflow",
     .meaning = "A sum overflowed on the way, although its fp32 result fits the format. This "
                "happens where the running sum is itself fp16: in a loss outside autocast, in an "
                "all-reduce, or in a convolution on a GTX 16 card.",
     .to_confirm = "Call the named op on `.float()` copies of its inputs. The result is finite, "
                   "and below 65,504.",
     .to_fix = "Sum in fp32, divide before you sum, or use bf16."},
    {.name = "result_too_large",
     .meaning = "An op's true result is larger than the format can hold. fp16 ends at 65,504. A "
                "loss scaler cannot help, because it acts only on the backward pass.",
     .to_confirm = "Run in fp32, and print `.abs().max()` of the result at the named line.",
     .to_fix = "Run that module in fp32, or use bf16, which has the range of fp32. Or keep the "
               "value small: scale attention's keys before the product, or normalise the input."},
    {.name = "mask_overflow",
     .meaning =
         "A finite mask value, such as -1e9, does not fit fp16. Either the op raises an error, or "
         "the mask becomes `-inf`, and the softmax of a row that is masked throughout is NaN.",
     .to_confirm = "Look at the batch for a sequence that is all padding, and at the constant on "
                   "the named line.",
     .to_fix = "Use `torch.finfo(scores.dtype).min` as the mask value, or add the mask in fp32."},
    {.name = "rounded_to_singularity",
     .meaning = "A value was rounded to exactly zero or one, ahead of a division, a log or a root "
                "that has no finite result there. The fp32 run is healthy. In fp16, any eps below "
                "3e-8 is zero.",
     .to_confirm = "Print the minimum and the maximum of the named op's input, in both precisions.",
     .to_fix = "Compute the op and its input in fp32, use an eps that the format can hold, or use "
               "a stable form such as `logsigmoid`."},
    {.name = "changed_while_scaled",
     .meaning =
         "The gradients are clipped, or otherwise changed, while they still carry the loss scale. "
         "The threshold is then thousands of times too small. fp32 with the same scaler fails too.",
     .to_confirm = "Print what `clip_grad_norm_` returns. It is about `scaler.get_scale()` times "
                   "the true norm.",
     .to_fix =
         "Call `scaler.unscale_(optimizer)` after the last `backward()`, and before you clip."},
    {.name = "scaler_state_lost",
     .meaning =
         "The loss scale grew eightfold or more in one step. That is a new scaler, as after a "
         "resume that did not load the old one, and it skips steps while it backs off again.",
     .to_confirm = "Compare `scaler.get_scale()` before saving and after resuming.",
     .to_fix = "Save `scaler.state_dict()` in the checkpoint, and load it."},
    {.name = "advanced_on_skipped_step",
     .meaning = "The learning-rate schedule moved on in a step that the scaler skipped, so it runs "
                "ahead of the optimiser.",
     .to_confirm = "Compare `scheduler.last_epoch` with the `step` in the optimiser's state.",
     .to_fix =
         "Call `scheduler.step()` only if `scaler.get_scale()` did not fall in `scaler.update()`."},
    {.name = "scale_too_low",
     .meaning = "The gradients are too small for fp16, and become zero. The answer names the first "
                "backward op that loses over a tenth of its magnitude so.",
     .to_confirm = "Count the zeros in that module's gradient, in fp16 and in fp32.",
     .to_fix = "Use a dynamic `GradScaler`, a higher fixed scale, or bf16."},
    {.name = "updates_rounded_away",
     .meaning = "An update is smaller than half the distance between neighbouring 16-bit values, "
                "so the weight stays as it was. The finding `lost_updates` gives the place.",
     .to_confirm = "Copy the weights, take one step, and count the elements that changed.",
     .to_fix = "Keep the weights in fp32, and compute in 16 bits under autocast. Or use an "
               "optimiser with stochastic rounding or Kahan summation."},
    {.name = "lost_precision",
     .meaning =
         "The format keeps too few digits for one computation, and a later op magnifies the "
         "error. The evidence is a `merged_values` or `cancellation` finding, an op that the fp32 "
         "shadow blames for the gradients' error, or only that the same loop is healthy in fp32.",
     .to_confirm = "Run the named line in fp32, with autocast off, and compare the loss.",
     .to_fix = "Keep that line or module in fp32. fp16 has three more bits than bf16, which may "
               "also be enough."},
    {.name = "precisions_disagree",
     .meaning = "The same quantity is computed twice, in different precisions, and the two are "
                "compared. The finding `disagreement` gives the place.",
     .to_confirm = "Compare the two before any update. They should be equal, and are not.",
     .to_fix = "Compute both in the same precision, best in fp32."},
    {.name = "sum_rounded_away",
     .meaning = "A long running sum is kept in 16 bits, and its later terms are too small to "
                "change it. The finding `long_sums` gives the place.",
     .to_confirm = "Add the same terms in fp32, and compare.",
     .to_fix = "Keep the running sum in fp32, and cast it once it is complete."},
    {.name = "constant_rounded_away",
     .meaning = "A decay, an eps or a bound has no effect in 16 bits. The finding `lost_constants` "
                "gives the place.",
     .to_confirm =
         "Apply the constant to one value of that dtype, and see whether the value changes.",
     .to_fix = "Apply the constant in fp32, or choose one that the format can hold."},
    {.name = "fp8_stale_scale",
     .meaning =
         "An fp8 scale does not fit its tensor, because it is fixed or comes from earlier steps. "
         "Values that pass 448 in e4m3, or 57,344 in e5m2, are clipped or become non-finite. "
         "A scale that is far too low turns them to zero.",
     .to_confirm =
         "Print `(x * scale).abs().max()` ahead of the cast. It should be just below the limit.",
     .to_fix = "Take the scale from the tensor that is being cast. Where it is only a little off, "
               "clamp to the format's range ahead of the cast."},
    {.name = "fp8_nonfinite_scale",
     .meaning = "An fp8 scale comes from a largest value that is zero or nearly so, as in a row of "
                "padding. Scaling then divides zero by zero, or multiplies it by infinity.",
     .to_confirm = "Print the least `amax` at the fault's line.",
     .to_fix = "Put a floor under it: `amax.clamp(min=1e-12)`."},
    {.name = "fp8_outliers",
     .meaning =
         "An outlier sets the fp8 scale of a whole tensor, and most other values become zero. "
         "The finding `flushed_values` gives the place.",
     .to_confirm =
         "Compare `x.abs().max()` with `x.abs().median()`. e4m3 spans a factor of 230,000.",
     .to_fix = "Give each row or block a scale of its own, or keep the layer in bf16."},
    {.name = "fp8_fast_accumulation",
     .meaning =
         "With `use_fast_accum=True`, Ada and Hopper keep a whole sum to 13 fraction bits, so "
         "a long one falls short. The finding `long_sums` gives the place.",
     .to_confirm = "Run the product with `use_fast_accum=False` too, and compare.",
     .to_fix = "Turn fast accumulation off, above all for the weight's gradient, which sums over "
               "all tokens."},
    {.name = "unknown",
     .meaning = "The run is not healthy, and the evidence fits none of the other causes.",
     .to_confirm =
         "Run in fp32 without a scaler, and then switch the scaler and autocast on, one at a time.",
     .to_fix = "Try the fixes in the answer, if it has any. They were verified by rerunning, "
               "whatever the cause."},
});

}  // namespace

std::span<const HelpEntry> cause_entries() { return cause_table; }

}  // namespace amp_regress
