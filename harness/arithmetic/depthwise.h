#pragma once

// Depthwise convolutions with one channel in each lane. As matrix products they would have a single
// row. The bits are the same either way.

#include "harness/arithmetic/convolution.h"

namespace amp_regress::internal {

/// True for an fp32 chain with one filter for each channel, on images that are small enough to
/// hold whole within the bound on scratch memory.
bool suits_depthwise(const Arithmetic& arithmetic, const ConvolutionShape& shape);

void depthwise_forward(Format format, const ConvolutionShape& shape, Elements input,
                       Elements weight, float* output);

void depthwise_input_gradient(Format format, const ConvolutionShape& shape,
                              Elements output_gradient, Elements weight, float* input_gradient);

void depthwise_weight_gradient(Format format, const ConvolutionShape& shape,
                               Elements output_gradient, Elements input, float* weight_gradient);

}  // namespace amp_regress::internal
