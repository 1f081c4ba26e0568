#pragma once

#include "harness/dispatch/op_call.h"

namespace amp_regress {

/// Runs a collective on gloo, with NCCL's roundings, shapes and dtypes. Both sum in the tensors'
/// own type. But for an average NCCL scales each rank's values first, so that the sum cannot
/// overflow, and gloo divides afterwards.
void run_collective_as_nccl(const OpCall& call);

}  // namespace amp_regress
