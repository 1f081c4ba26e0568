#include "harness/training/module_call.h"

#include <utility>

namespace amp_regress {
namespace {

thread_local const ModuleListener::Callback* listener = nullptr;

}  // namespace

ModuleCall::ModuleCall(const torch::nn::Module& module) {
  if (listener != nullptr) handling_ = (*listener)(module);
}

at::Tensor ModuleCall::input(const at::Tensor& tensor) const {
  return handling_.in_fp32 && tensor.defined() && tensor.is_floating_point() ? tensor.to(at::kFloat)
                                                                             : tensor;
}

ModuleListener::ModuleListener(Callback on_call)
    : on_call_(std::move(on_call)), outer_(std::exchange(listener, &on_call_)) {}

ModuleListener::~ModuleListener() { listener = outer_; }

}  // namespace amp_regress
