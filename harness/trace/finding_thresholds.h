// The thresholds by which a finding is made. The help takes its numbers from here.
//
// Errors are relative, in the L2 norm. No error separates sound runs from faulty ones by itself:
// small sound loops in bf16 have gradients that are 0.3% off, and deep pretrained models 3% to 15%.
// So a finding needs both a large error and a few lines that make most of it.
#pragma once

namespace amp_regress::thresholds {

// The fp32 shadow.

/// Of all gradients together, beside their largest norm so far: training shrinks the gradients, and
/// leaves their noise. It holds for an optimiser's step sizes too.
inline constexpr double harmful_gradient_error = 0.2;

/// Gradients with more noise than signal are a finding even if no few lines account for it, unless
/// it is the layers' own: a deep, fresh network with batch norm magnifies any rounding that far.
inline constexpr double ruinous_gradient_error = 1;

/// Of gradients or outputs, this is enough if one op has multiplied the lines' relative error by
/// `harmful_gain`, as a sine does to a large angle. A softmax over GPT-2's logits gains about 6.
inline constexpr double harmful_magnified_error = 0.05;
inline constexpr double harmful_gain = 32;

/// A line has lost digits if its rounding makes up this share of a later value, or this many nats
/// at a softmax, an exponential or a logarithm. That is sixty roundings to bf16. Layers and
/// residual connections do not count, nor does an error that has passed through a layer: in a sound
/// model in pure bf16, two or three such lines make most of the error.
inline constexpr double lost_digits = 0.1;

/// Of gradients or outputs, this is enough if it comes from such a line. A small sound loop has a
/// third of it.
inline constexpr double harmful_error_from_lost_digits = 0.01;

/// So is it if lines that are no layers make this share of it, and it is this many of their
/// roundings.
inline constexpr double overwhelming_share = 0.9;
inline constexpr double overwhelming_roundings = 20;

/// Of a ratio that is 1 in fp32: one rounding to bf16. fp16 stays below it.
inline constexpr double harmful_ratio_error = 0.002;

/// In nats, for a policy's summed log-probabilities while they still equal its reference's. The two
/// have the same rounding only until training moves one.
inline constexpr double harmful_margin_error = 0.25;

/// Two evaluations are of the same thing if their gap in fp32 is below this share of the real one.
inline constexpr double same_in_fp32 = 0.01;

/// Of the spread of one column of a model's input. Below this, rounding adds under 4% to its
/// variance.
inline constexpr double harmful_feature_error = 0.2;

/// The same for a comparison: its wrong answers, as a share of the rarer answer.
inline constexpr double harmful_comparison_error = 0.1;

/// Of the indices that `bucketize` or a ranking gives for positions or data. A network's own
/// outputs do not count, since they are uncertain by far more than a bucket.
inline constexpr double harmful_bucket_error = 0.2;

/// Once the loss has diverged from fp32's, less is enough to name the op: an error of this size, if
/// the op makes this share of its square or an op after it has magnified its part.
inline constexpr double telling_gradient_error = 0.1;
inline constexpr double telling_share = 0.4;

/// Of a model's output, in a run that does not train.
inline constexpr double harmful_output_error = 0.2;

/// Of an output's variation along its last axis, as in a forecast whose level is far from 0. At
/// half, the format has about two values for the whole variation.
inline constexpr double harmful_variation_error = 0.5;

/// A value that is taken out of 16 bits after the model counts as an output too, if its whole error
/// is below this. With more it is a difference, such as a script's own comparison with fp32.
inline constexpr double error_of_a_level = 0.02;

/// The share of a ranking's picks that fp32 would not make. A sound router swaps about 1%.
inline constexpr double harmful_choice_error = 0.05;

/// Near ties may go either way without harm, so the scores' error also has to reach this share of
/// their spread. A fresh sigmoid router in bf16 has 2%.
inline constexpr double harmful_score_noise = 0.05;

/// Fewer picks in a step, or values in a result, may differ by chance.
inline constexpr double fewest_choices = 32;

/// With this share wrong, and this many, a ranking is broken wherever it is and whatever the
/// spread: its best scores have merged. Greedy decoding in bf16 stays far below.
inline constexpr double broken_choice_error = 0.4;
inline constexpr double fewest_wrong_choices = 6;

/// A frozen tensor has drifted if writes that cancel in fp32, to within this share of the real
/// change, have moved it.
inline constexpr double cancelled_change = 0.01;

/// A state that inference carries along is followed while its error grows by this factor with each
/// doubling of the steps. Independent roundings make it grow by 1.4.
inline constexpr double drifting_growth = 1.1;

/// A finding names at most this many lines, which have to make this share of the squared error.
inline constexpr int most_culprits = 5;
inline constexpr double culprits_share = 0.8;

/// With those lines exact, at most this share of the error may be left.
inline constexpr double left_by_a_cure = 0.5;

/// A line does not matter if, with it exact, this share of every error is left. A lost discount or
/// bound leaves 82% to 89%, but pushes the same way in every step.
inline constexpr double left_by_no_help = 0.95;

/// Of ReLU masks, signs and comparisons, about 0.5% differ in any bf16 run.
inline constexpr double notable_decision_error = 0.02;

/// Up to this, an error is called ordinary. One product in fp8 costs 4%, and so fp8 gets more.
inline constexpr double ordinary_error = 0.15;
inline constexpr double ordinary_error_in_fp8 = 0.3;

/// An op that multiplies a relative error by this much is named as its magnifier.
inline constexpr double notable_gain = 4;

// Updates, running sums, fp16 gradients and fp8, which are measured where they happen.

/// The share of a state's change that is lost. By magnitude, not by count: every optimiser has many
/// tiny updates that carry no weight.
inline constexpr double harmful_update_loss = 0.5;

/// Beside the largest updates of the same step, a bias's are negligible below this. One ahead
/// of a softmax gets only the noise of its gradient, which is a few times less. A backbone's
/// matrices may have so small a learning rate, and always count.
inline constexpr double negligible_update = 0.01;

/// A moving average with this weight follows its input to within 8% in bf16, and is not expected to
/// do better: momentum is one.
inline constexpr double brisk_average = 0.05;

/// Of a running sum: twelve times the error of rounding the exact sum once to bf16.
inline constexpr double harmful_sum_error = 0.02;

/// Autograd sums a weight's gradients in 16 bits wherever autocast's cast is used many times, as in
/// any recurrent loop. A batch's own noise is larger than this.
inline constexpr double harmful_error_of_shared_cast = 0.1;
inline constexpr int fewest_terms = 16;

/// Softmax leaves many tiny gradients whose loss is harmless, so these go by magnitude, not count.
/// The first is enough to explain a run that went wrong, and the second is a finding by itself.
inline constexpr double harmful_flush = 0.1;
inline constexpr double ruinous_flush = 0.5;

/// At this scale, what underflows is below 1.2e-10: about 1% of Adam's eps.
inline constexpr double ample_scale = 256;

/// The shares of an fp8 tensor's values, and of its average row's size, that become 0. Normal
/// values reach both at once, when all below 0.7 standard deviations are flushed.
inline constexpr double harmful_flushed_count = 0.5;
inline constexpr double harmful_flushed_size = 0.2;

/// Of the norm of a tensor that fp8 clips. Rounding to e4m3 costs 2.6%, and clipping normal values
/// at two standard deviations 11%.
inline constexpr double harmful_clip = 0.1;

/// Delayed scaling cuts a rare large gradient short, which is no worse than gradient clipping. So
/// only the forward pass is held to this in a single step.
inline constexpr double ruinous_clip = 0.5;

/// Of an fp8 product with fast accumulation: as much as rounding both operands to e4m3 costs.
inline constexpr double harmful_accumulation_error = 0.04;

}  // namespace amp_regress::thresholds
