// Results that stay channels-last on the CPU, and not on CUDA. Code may `view` them.
#include <ATen/ATen.h>

#include "harness/emulation/op_table.h"
#include "harness/emulation/rules/rule.h"
#include "harness/emulation/torch_release.h"

namespace amp_regress {
namespace {

void run_contiguous(const OpCall& call) {
  run_emulated(call);
  if (call.schema().is_mutable()) return;
  call.results()[0] = call.results()[0].toTensor().contiguous();
}

void upsample_few_channels_contiguous(const OpCall& call) {
  const c10::IValue& input = call.arguments()[0];
  const bool has_few = input.toTensor().dim() == 4 && input.toTensor().size(1) < 4;
  has_few ? run_contiguous(call) : run_emulated(call);
}

}  // namespace

Rule layout_rule(std::string_view name) {
  // PyTorch 2.15 has a channels-last kernel.
  if (name == "native_group_norm" && !is_torch_since(15)) return run_contiguous;
  const bool is_nearest = name == "upsample_nearest2d" || name == "_upsample_nearest_exact2d";
  return is_nearest ? upsample_few_channels_contiguous : nullptr;
}

}  // namespace amp_regress
