// Every threshold by which two runs are judged. Unless it says otherwise, each is a relative
// distance in the L2 norm. A tensor's "gap" is the distance of its real values from its twin.
#pragma once

namespace amp_regress::allowances {

/// Weights and inputs that are closer than this count as the same.
inline constexpr double same_start = 3e-7;

/// From the same start, two runs' twins differ only by fp32's own rounding. That is 8,192 times
/// finer than fp16's, so this share of the gap leaves a margin of 32.
inline constexpr double share_of_gap = 1.0 / 256;
inline constexpr double least_for_twins = 4e-6;
/// A run in fp32 has no gap to tell how much its model magnifies rounding.
inline constexpr double least_without_twins = 3e-5;
inline constexpr double least_for_gradients = 4e-5;
inline constexpr double least_for_gradients_without_twins = 2e-4;
/// Of the loss, or of 1 if it is smaller, since its terms may cancel.
inline constexpr double least_for_loss = 1e-5;

/// Where the runs start a rounding apart, or a twin was lost, this many gaps are allowed, and at
/// least this many roundings.
inline constexpr double gaps = 6;
inline constexpr double roundings_in_forward = 4;
inline constexpr double roundings_in_gradients = 16;

/// Times the error that other ReLU masks or other choices have made in the twins.
inline constexpr double decisions = 4;

/// A difference in the forward pass does not count if the gradients, or the loss, are this much
/// closer. Attention backends give other values for padding, for one.
inline constexpr double unseen_by_gradients = 0.1;
inline constexpr double unseen_by_loss = 1e-5;

/// Only for finding a place: how far apart two outputs are when the order of their rows counts.
inline constexpr double rows_in_place = 0.05;
inline constexpr double rows_moved = 0.2;

/// Gradients differ by a constant factor if that is this many times further from 1 than they are
/// apart without it.
inline constexpr double clear_factor = 4;
/// A factor in the backward pass that is closer to 1 cannot be told from other ReLU masks.
inline constexpr double least_gain = 0.005;

/// Once the weights have drifted apart, a distance may grow by this much from one step to the next,
/// and anything below these floors passes.
inline constexpr double growth = 10;
inline constexpr double least_for_drifted_inputs = 0.05;
inline constexpr double least_for_drifted_outputs = 0.02;
inline constexpr double least_for_drifted_gradients = 0.2;

/// A stage of the update may multiply the distance that it is given by this much.
inline constexpr double update_gain = 6;
/// Adam's bias correction is 6e-5 off in fp32, as the fused kernel computes it.
inline constexpr double least_for_updates = 5e-4;
/// Ranks may exchange their gradients in bf16.
inline constexpr double least_between_ranks = 1e-2;
/// Of an optimiser's settings, which may be held in fp32.
inline constexpr double same_setting = 1e-6;

/// A run has resumed at a step if its weights are within this share of that step's update.
inline constexpr double resumed_within = 0.4;

}  // namespace amp_regress::allowances
