#pragma once

#include "harness/arithmetic/operand.h"

namespace amp_regress::internal {

/// The blocked matrix product behind `matmul` and the convolutions. Its scratch memory does not
/// depend on the result's size. Throws std::invalid_argument for an arithmetic that no GPU could
/// have.
void multiply(const Arithmetic& arithmetic, const Operand& a, const Operand& b,
              const Result& result, Start start = Start::zero);

}  // namespace amp_regress::internal
