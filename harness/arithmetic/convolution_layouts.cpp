#include "harness/arithmetic/convolution_layouts.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace amp_regress::internal {
namespace {

/// One group's channels of a dense tensor, each as a row.
Layout channel_rows(const ConvolutionShape& shape, Index channels, const Extent& image) {
  return {.channels = channels / shape.groups,
          .channel_stride = volume(image),
          .samples = shape.batch,
          .sample_stride = channels * volume(image),
          .image = image,
          .positions = image};
}

/// Narrows a phase, along one axis, to the input positions with this remainder.
void restrict_axis(const ConvolutionShape& shape, int axis, Index remainder, Phase& phase) {
  const Index stride = shape.stride[axis];
  const Index dilation = shape.dilation[axis];
  const Index kernel = shape.kernel[axis];
  // Tap t meets input position i at output position (i + padding - t * dilation) / stride.
  const Index reach = remainder + shape.padding[axis];
  Index first_tap = 0;
  while (first_tap < kernel && (reach - (first_tap * dilation)) % stride != 0) ++first_tap;
  const Index tap_step = stride / std::gcd(stride, dilation);
  const Index taps = ceil_div(kernel - first_tap, tap_step);
  const Index positions = ceil_div(shape.input[axis] - remainder, stride);

  phase.weight.origin[axis] = first_tap;
  phase.weight.positions[axis] = taps;
  phase.weight.position_step[axis] = tap_step;

  phase.output_patches.origin[axis] = (reach - (first_tap * dilation)) / stride;
  phase.output_patches.taps[axis] = taps;
  phase.output_patches.tap_step[axis] = -(tap_step * dilation / stride);
  phase.output_patches.positions[axis] = positions;

  phase.input.origin[axis] = remainder;
  phase.input.positions[axis] = positions;
  phase.input.position_step[axis] = stride;
}

}  // namespace

Layout input_patches(const ConvolutionShape& shape) {
  Layout layout = channel_rows(shape, shape.in_channels, shape.input);
  layout.origin = {-shape.padding[0], -shape.padding[1], -shape.padding[2]};
  layout.taps = shape.kernel;
  layout.tap_step = shape.dilation;
  layout.positions = shape.output;
  layout.position_step = shape.stride;
  return layout;
}

Layout output_matrix(const ConvolutionShape& shape) {
  return channel_rows(shape, shape.out_channels, shape.output);
}

Layout weight_matrix(const ConvolutionShape& shape) {
  const Index terms = shape.in_channels / shape.groups * volume(shape.kernel);
  return plain_layout(shape.out_channels / shape.groups, terms, terms, 1);
}

std::vector<Phase> input_gradient_phases(const ConvolutionShape& shape) {
  const Layout filters = weight_matrix(shape);
  std::vector<Phase> phases{{.weight = {.channels = shape.in_channels / shape.groups,
                                        .channel_stride = volume(shape.kernel),
                                        .samples = filters.channels,
                                        .sample_stride = filters.channel_stride,
                                        .image = shape.kernel},
                             .output_patches = output_matrix(shape),
                             .input = channel_rows(shape, shape.in_channels, shape.input)}};
  for (int axis = 0; axis < 3; ++axis) {
    std::vector<Phase> split;
    for (const Phase& phase : phases) {
      for (Index remainder = 0; remainder < std::min(shape.stride[axis], shape.input[axis]);
           ++remainder) {
        restrict_axis(shape, axis, remainder, split.emplace_back(phase));
      }
    }
    phases = std::move(split);
  }
  return phases;
}

}  // namespace amp_regress::internal
