#include "harness/device/fallback_takeover.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace amp_regress {

c10::KernelFunction take_private_fallback(c10::DispatchKey key);

// The dispatcher allows one fallback for a key, and lets only its owner remove it. An explicit
// instantiation may name private members, so a LibTorch that renames these fails to compile.
template <auto fallbacks, auto deregister>
struct DispatcherAccess {
  friend c10::KernelFunction take_private_fallback(c10::DispatchKey key) {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    c10::KernelFunction kernel =
        (dispatcher.*fallbacks)[c10::getDispatchTableIndexForDispatchKey(key)].kernel;
    if (kernel.isValid()) (dispatcher.*deregister)(key);
    return kernel;
  }
};
template struct DispatcherAccess<&c10::Dispatcher::backendFallbackKernels_,
                                 &c10::Dispatcher::deregisterFallback_>;

c10::KernelFunction take_fallback(c10::DispatchKey key) { return take_private_fallback(key); }

}  // namespace amp_regress
