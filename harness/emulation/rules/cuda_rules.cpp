#include "harness/emulation/rules/cuda_rules.h"

#include <unordered_map>

#include "harness/dispatch/collectives.h"
#include "harness/dispatch/lasting_schema.h"
#include "harness/emulation/nccl.h"
#include "harness/emulation/op_table.h"
#include "harness/emulation/placement.h"
#include "harness/emulation/rules/rule.h"

namespace amp_regress {
namespace {

struct Rules {
  explicit Rules(const c10::OperatorHandle& op) {
    if (is_collective(op.schema())) run = run_collective_as_nccl;
    if (op.schema().name().starts_with("torchvision::")) run = run_torchvision_op;
    if (!op.schema().name().starts_with("aten::")) return;
    const std::string_view name = base_name(op.schema());
    refuse = refusal_of(name);
    for (const auto find : {fourier_rule, more_dtypes_rule, fused_optimizer_rule, layout_rule}) {
      if (const Rule found = find(name)) run = found;
    }
  }

  Rule refuse = nullptr;
  Rule run = run_emulated;
};

void on_fourier_function(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  fourier_rule(base_name(op.schema()))({op, {}, *stack});
}

const Rules& rules_for(const OpCall& call) {
  thread_local std::unordered_map<const c10::FunctionSchema*, Rules> known;
  return known.try_emplace(&lasting_schema(call.op), call.op).first->second;
}

void run_on_gpu(const OpCall& call) {
  const Rules& rules = rules_for(call);
  if (rules.refuse != nullptr) rules.refuse(call);
  // An op such as randn has no backend yet, and the op that fills its tensor comes here in turn.
  call.remaining_keys.has_backend(c10::BackendComponent::CPUBit) ? rules.run(call) : call.run();
}

// DDP makes its buckets in C++, where nothing says that they are the GPU's.
void run_on_host(const OpCall& call) {
  rules_for(call).run == run_collective_as_nccl ? run_collective_as_nccl(call) : call.run();
}

}  // namespace

void run_by_cuda_rules(const OpCall& call) { run_placed(call, run_on_gpu, run_on_host); }

torch::Library register_cuda_only_dtypes() {
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU, __FILE__,
                         __LINE__);
  for (const std::string& name : fourier_functions()) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&on_fourier_function>());
  }
  return library;
}

}  // namespace amp_regress
