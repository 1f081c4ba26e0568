#pragma once

#include "harness/arithmetic/operand.h"

namespace amp_regress::internal {

/// The longest side of a region that is estimated.
inline constexpr Index estimated_side = 256;

/// Whether estimates exist for this arithmetic, and are quicker than the exact kernels at this
/// size.
bool suits_estimates(const Kernels& vector, const Arithmetic& arithmetic, Index rows, Index columns,
                     Index terms);

/// Writes a region of a result that is only going to be rounded to bf16. Each sum is the Tensor
/// Core's, or another number that rounds to the same. Returns false, having written nothing, where
/// estimates do not suit, or where the values are too extreme.
bool try_estimates(const Kernels& vector, const Arithmetic& arithmetic, const Operand& a,
                   const Operand& b, const Result& result, const Region& region);

}  // namespace amp_regress::internal
