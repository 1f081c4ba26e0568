#pragma once

// A convolution's tensors as matrices. Each layout is that of the first group.

#include <vector>

#include "harness/arithmetic/layout.h"

namespace amp_regress::internal {

/// Rows: input channel and kernel position. Columns: sample and output position.
Layout input_patches(const ConvolutionShape& shape);

/// Rows: output channel. Columns: sample and output position.
Layout output_matrix(const ConvolutionShape& shape);

/// Rows: output channel. Columns: input channel and kernel position.
Layout weight_matrix(const ConvolutionShape& shape);

/// With a stride, only some kernel positions ever meet a given input position. Input positions
/// with the same remainders by the stride share them, and form one matrix product.
struct Phase {
  Layout weight;          ///< Rows: input channel. Columns: output channel and kernel position.
  Layout output_patches;  ///< Rows: output channel and kernel position. Columns: as below.
  Layout input;           ///< Rows: input channel. Columns: sample and input position.
};

/// Together they hold each input position once.
std::vector<Phase> input_gradient_phases(const ConvolutionShape& shape);

}  // namespace amp_regress::internal
