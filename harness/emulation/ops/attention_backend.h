#pragma once

#include <ATen/SDPBackend.h>

#include "harness/dispatch/op_call.h"

namespace amp_regress {

/// The backend that PyTorch picks on the emulated GPU, for the arguments of
/// scaled_dot_product_attention. Throws if none of those that are switched on takes them.
at::SDPBackend choose_attention_backend(const OpCall& call);

}  // namespace amp_regress
