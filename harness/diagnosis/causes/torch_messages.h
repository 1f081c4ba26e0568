// PyTorch's exceptions and warnings whose text is the only evidence of what happened.
#pragma once

#include <array>
#include <string_view>

namespace amp_regress {

struct TorchMessage {
  std::string_view name;
  std::array<std::string_view, 2> phrases;  ///< Either will do. The second may be empty.

  [[nodiscard]] bool is_in(std::string_view text) const {
    return text.find(phrases[0]) != std::string_view::npos ||
           (!phrases[1].empty() && text.find(phrases[1]) != std::string_view::npos);
  }
};

/// tests/python/checks/test_torch_messages.py provokes each in the installed PyTorch.
namespace torch_says {

inline constexpr TorchMessage scaler_not_updated{
    "scaler_not_updated", {"step() has already been called", "is being called after step()"}};
inline constexpr TorchMessage scaler_never_stepped{"scaler_never_stepped",
                                                   {"No inf checks were recorded prior to update"}};
// In these two, the second phrase is that of the scenarios' own GradScaler.
inline constexpr TorchMessage fp16_gradients{
    "fp16_gradients", {"Attempting to unscale FP16 gradients", "cannot unscale fp16 gradients"}};
inline constexpr TorchMessage unscaled_already{
    "unscaled_already", {"unscale_() has already been called", "has already unscaled"}};
inline constexpr TorchMessage number_does_not_fit{"number_does_not_fit", {"without overflow"}};
inline constexpr TorchMessage no_graph{"no_graph", {"does not require grad"}};
// The second is from fused attention, which warns only on a real GPU.
inline constexpr TorchMessage not_deterministic{
    "not_deterministic",
    {"does not have a deterministic implementation", "non-deterministic algorithm"}};

inline constexpr std::array all{scaler_not_updated, scaler_never_stepped, fp16_gradients,
                                unscaled_already,   number_does_not_fit,  no_graph,
                                not_deterministic};

}  // namespace torch_says
}  // namespace amp_regress
