#include "harness/dispatch/op_hook.h"

#include <c10/core/AutogradState.h>
#include <c10/core/impl/PyInterpreterHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <utility>

#include "harness/dispatch/fallback_takeover.h"
#include "harness/dispatch/kernel_body.h"
#include "harness/dispatch/subclasses.h"

#if __has_include(<c10/core/impl/FakeTensorModeTLS.h>)
#include <c10/core/impl/FakeTensorModeTLS.h>
#endif

namespace amp_regress {
namespace {

// The one key between autograd and the backends that sees convolutions whole, and that training
// does not use. Newer PyTorch has a fallback there for its fake tensors, which keep getting it.
constexpr c10::DispatchKey hook_key = c10::DispatchKey::Fake;

thread_local const OpObserver* innermost_observer = nullptr;
thread_local CpuKernels::Kernel replacement = nullptr;
thread_local int depth = 0;

const c10::KernelFunction& pytorchs_fallback() {
  static const c10::KernelFunction kernel = take_fallback(hook_key);
  return kernel;
}

bool is_for_fake_tensors() {
#if __has_include(<c10/core/impl/FakeTensorModeTLS.h>)
  if (c10::impl::FakeTensorModeTLS::get_state()) return true;
#endif
  return !c10::impl::tls_is_dispatch_key_included(hook_key);
}

bool computes_on_cpu(c10::DispatchKeySet keys) {
  // An op that makes a tensor from none has no backend yet.
  if (keys.highestBackendKey() == c10::BackendComponent::InvalidBit) {
    return keys.has(c10::DispatchKey::BackendSelect);
  }
  return keys.has_backend(c10::BackendComponent::CPUBit) &&
         !keys.has_backend(c10::BackendComponent::MetaBit);
}

bool holds_subclass(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), holds_subclass);
  return value.isTensor() && is_python_subclass(value.toTensor());
}

// A TorchDispatchMode or a tensor subclass gets the op first, and the ops on plain tensors that it
// calls in turn come back to the hook. PyTorch's own fallback for the Python key would switch off
// every key above that one, the hook's included, so we call Python ourselves.
void hand_to_python(const OpCall& call) {
  const bool has_taker = c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
                         std::ranges::any_of(call.arguments(), holds_subclass);
  if (!has_taker || call.op.hasKernelForDispatchKey(c10::DispatchKey::Python)) return call.run();
  constexpr c10::DispatchKeySet above_hook =
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
      (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, hook_key) |
       c10::DispatchKeySet(hook_key));
  const c10::impl::ExcludeDispatchKeyGuard excluded(above_hook);
  (*c10::impl::getGlobalPyInterpreter())->dispatch(call.op, &call.stack);
}

// Such as `to` and `reshape`, which come here whole in inference mode. Only the op that they call
// in turn shows whether they made a view, or a copy that may have overflowed.
bool views_or_copies(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return !returns.empty() && returns[0].alias_info() != nullptr && !is_written(returns[0]) &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

void on_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (pytorchs_fallback().isValid() && is_for_fake_tensors()) {
    pytorchs_fallback().callBoxed(op, keys, stack);
    return;
  }
  constexpr c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, hook_key);
  const OpCall call{op, keys & below, *stack};
  if (keys.has(c10::DispatchKey::Python)) return hand_to_python(call);
  if (depth == 0 && innermost_observer != nullptr && (views_or_copies(op) || is_seen_inside(op))) {
    return call.run();
  }
  if (depth == 0 && innermost_observer != nullptr) innermost_observer->notify_before(call);
  {
    ++depth;
    const auto leave = c10::make_scope_exit([] { --depth; });
    if (replacement != nullptr && computes_on_cpu(keys)) {
      replacement(call);
    } else {
      call.run();
    }
  }
  if (depth == 0 && innermost_observer != nullptr) innermost_observer->notify_after(call);
}

c10::DispatchKey registered_hook_key() {
  static const torch::Library library = [] {
    pytorchs_fallback();  // Frees the key.
    torch::Library fallback(torch::Library::IMPL, "_", hook_key, __FILE__, __LINE__);
    fallback.fallback(torch::CppFunction::makeFromBoxedFunction<&on_op>());
    return fallback;
  }();
  return hook_key;
}

}  // namespace

OpHook::OpHook() : included_(registered_hook_key()) {}

CpuKernels::CpuKernels(Kernel kernel) : outer_(std::exchange(replacement, kernel)) {}

CpuKernels::~CpuKernels() { replacement = outer_; }

PlainOps::PlainOps()
    : excluded_(c10::DispatchKeySet(hook_key) | c10::autocast_dispatch_keyset |
                c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

OpObserver::OpObserver(Callback after_op, Callback before_op)
    : after_op_(std::move(after_op)),
      before_op_(std::move(before_op)),
      outer_(std::exchange(innermost_observer, this)),
      backward_was_threaded_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  // A GPU's backward pass would run on a thread of its own, out of this observer's sight.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

OpObserver::~OpObserver() {
  innermost_observer = outer_;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(backward_was_threaded_);
}

void OpObserver::notify_before(const OpCall& call) const {
  const PlainOps plain;
  for (const OpObserver* observer = this; observer != nullptr; observer = observer->outer_) {
    if (observer->before_op_) observer->before_op_(call);
  }
}

void OpObserver::notify_after(const OpCall& call) const {
  const PlainOps plain;
  for (const OpObserver* observer = this; observer != nullptr; observer = observer->outer_) {
    observer->after_op_(call);
  }
}

}  // namespace amp_regress
