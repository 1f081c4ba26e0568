// Preloaded, this makes LibTorch say that it has a GPU. It still cannot compute on one.
#include <ATen/detail/CUDAHooksInterface.h>

namespace at::detail {

const CUDAHooksInterface& getCUDAHooks() {
  static const struct : CUDAHooksInterface {
    bool hasCUDA() const override { return true; }
  } hooks{};
  return hooks;
}

}  // namespace at::detail
