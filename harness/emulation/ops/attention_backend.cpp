// The conditions are those of sdp_utils.cpp in PyTorch, with the cuDNN that its wheels bring.
#include "harness/emulation/ops/attention_backend.h"

#include <ATen/ATen.h>
#include <c10/util/env.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <string>
#include <utility>

#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/ops/cuda_kernel.h"
#include "harness/emulation/torch_release.h"

namespace amp_regress {
namespace {

using at::SDPBackend;

struct AttentionRequest {
  explicit AttentionRequest(const OpCall& call)
      : query(tensor_named(call, "query")),
        key(tensor_named(call, "key")),
        value(tensor_named(call, "value")),
        mask(tensor_named(call, "attn_mask")),
        dropout(call.find("dropout_p")->toDouble()),
        is_causal(call.find("is_causal")->toBool()),
        enable_gqa(call.find("enable_gqa")->toBool()) {}

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;
  double dropout;
  bool is_causal;
  bool enable_gqa;
  Capability capability = Emulation::current()->profile().capability;

  [[nodiscard]] bool is_16_bit() const { return is_low_precision(query.scalar_type()); }
  [[nodiscard]] c10::SymInt width() const { return query.sym_size(3); }

  [[nodiscard]] bool trains() const {
    return at::GradMode::is_enabled() &&
           (query.requires_grad() || key.requires_grad() || value.requires_grad());
  }

  [[nodiscard]] bool heads_fit(bool can_share) const {
    return std::ranges::all_of(std::array{key, value}, [&](const at::Tensor& tensor) {
      return tensor.sym_size(1) == query.sym_size(1) ||
             (can_share && enable_gqa && tensor.sym_size(1) > 0 &&
              query.sym_size(1) % tensor.sym_size(1) == 0);
    });
  }
};

// The first need that is not met, or nothing.
std::string_view first_unmet(std::initializer_list<std::pair<bool, std::string_view>> needs) {
  const auto* const unmet = std::ranges::find(needs, false, [](auto need) { return need.first; });
  return unmet == needs.end() ? "" : unmet->second;
}

std::string_view unmet_by_any_fused_kernel(const AttentionRequest& r) {
  if (r.query.dim() != 4 || r.key.dim() != 4 || r.value.dim() != 4) {
    return "a 4-D query, key and value";
  }
  const auto is_dense = [](const at::Tensor& x) { return !x.defined() || x.sym_stride(-1) == 1; };
  return first_unmet(
      {{r.query.sym_size(0) == r.key.sym_size(0) && r.query.sym_size(0) == r.value.sym_size(0),
        "the same batch size in the query, key and value"},
       {r.query.sym_size(2) != 0 && r.key.sym_size(2) != 0, "sequences that are not empty"},
       {r.width() == r.key.sym_size(3) && r.width() > 0 && r.value.sym_size(3) > 0,
        "the same head size, above 0, in the query and key"},
       {std::ranges::all_of(std::array{r.query, r.key, r.value, r.mask}, is_dense),
        "a stride of 1 in the last dimension"}});
}

std::string_view unmet_by_flash(const AttentionRequest& r) {
  const bool lacks_memory = r.trains() && r.capability.major == 8 && r.capability.minor >= 6 &&
                            r.width() > 192 && (r.width() <= 224 || r.dropout > 0);
  return first_unmet(
      {{r.capability.major >= 8, "compute capability 8.0"},
       {r.is_16_bit(), "fp16 or bf16"},
       {!r.mask.defined(), "no attn_mask"},
       {r.width() == r.value.sym_size(3) && r.width() <= 256, "one head size, of at most 256"},
       {!lacks_memory, "a head size of at most 192 to train on this GPU"},
       {!r.is_causal || r.query.sym_size(2) == r.key.sym_size(2),
        "as many queries as keys with is_causal"},
       {r.heads_fit(true) && r.key.sym_size(1) == r.value.sym_size(1),
        "the same number of heads, or enable_gqa"}});
}

std::string_view unmet_by_efficient(const AttentionRequest& r) {
  const at::ScalarType type = r.query.scalar_type();
  const bool is_ampere = r.capability.major >= 8;
  const std::int64_t alignment = r.is_16_bit() ? 8 : is_ampere ? 4 : 1;
  return first_unmet(
      {{type == at::kFloat || type == at::kHalf || (type == at::kBFloat16 && is_ampere),
        "fp32, fp16, or bf16 with compute capability 8.0"},
       {r.width() % alignment == 0 && r.value.sym_size(3) % alignment == 0,
        "heads of a multiple of 16 bytes"},
       {r.heads_fit(is_torch_since(14)) && r.key.sym_size(1) == r.value.sym_size(1),
        "the same number of heads in the query, key and value"}});
}

bool cudnn_takes_head_sizes(const AttentionRequest& r) {
  const c10::SymInt width = r.width();
  const c10::SymInt value_width = r.value.sym_size(3);
  if (width % 8 != 0 || value_width % 8 != 0) return false;
  if (width <= 128 && value_width <= 128) return true;
  const bool has_wide_heads =
      r.capability.major == 9 || (r.capability.major == 10 && is_torch_since(14));
  if (!has_wide_heads || width > 256 || value_width > 256) return false;
  return !is_torch_since(14) || !r.trains() || (width == 192 && value_width == 128) ||
         (width == 256 && value_width == 256);
}

std::string_view unmet_by_cudnn(const AttentionRequest& r) {
  constexpr std::int64_t largest_grid = 65535;
  const at::Context& context = at::globalContext();
  return first_unmet(
      {{r.capability.major >= 8, "compute capability 8.0"},
       {r.is_16_bit(), "fp16 or bf16"},
       {!context.deterministicAlgorithms() || context.deterministicAlgorithmsWarnOnly(),
        "leave to be nondeterministic"},
       {!r.mask.defined() || ((r.mask.dim() == 2 || r.mask.dim() == 4) && !r.mask.requires_grad()),
        "a 2-D or 4-D attn_mask without a gradient"},
       {cudnn_takes_head_sizes(r),
        "a head size that is a multiple of 8, and at most 128 (256 in some cases from an H100 on)"},
       {!is_torch_since(12) || r.dropout * 16 == std::floor(r.dropout * 16),
        "a dropout that is a multiple of 1/16"},
       {!is_torch_since(13) ||
            (r.query.sym_size(0) <= largest_grid && r.query.sym_size(1) <= largest_grid),
        "at most 65,535 samples and heads"},
       {r.key.sym_size(2) != 1 && (r.dropout == 0 || r.query.sym_size(2) != 1),
        "more than one key, and with dropout more than one query"},
       {r.heads_fit(true), "the same number of heads, or enable_gqa"}});
}

struct FusedBackend {
  SDPBackend backend;
  std::string_view name;
  bool (at::Context::*is_enabled)() const;
  std::string_view (*unmet_need)(const AttentionRequest&);
};

constexpr auto fused_backends = std::to_array<FusedBackend>(
    {{SDPBackend::flash_attention, "Flash", &at::Context::userEnabledFlashSDP, unmet_by_flash},
     {SDPBackend::efficient_attention, "Memory-efficient", &at::Context::userEnabledMemEfficientSDP,
      unmet_by_efficient},
     {SDPBackend::cudnn_attention, "cuDNN", &at::Context::userEnabledCuDNNSDP, unmet_by_cudnn}});

// PyTorch puts cuDNN first on Hopper and Blackwell if it is newer than 9.15.0, as it is in the
// wheels of 2.11 and later. An order that the user has set stays.
auto backend_order(const Capability& capability) {
  auto order = at::globalContext().sDPPriorityOrder();
  constexpr std::array usual{SDPBackend::flash_attention, SDPBackend::efficient_attention,
                             SDPBackend::math, SDPBackend::cudnn_attention};
  if (is_torch_since(11) && (capability.major == 9 || capability.major == 10) &&
      std::equal(usual.begin(), usual.end(), order.begin()) &&
      c10::utils::check_env("TORCH_CUDNN_SDPA_DEPRIORITIZED") != true) {
    std::rotate(order.begin(), order.begin() + 3, order.begin() + 4);
  }
  return order;
}

}  // namespace

SDPBackend choose_attention_backend(const OpCall& call) {
  const AttentionRequest request(call);
  std::string reasons;
  for (const SDPBackend backend : backend_order(request.capability)) {
    if (backend == SDPBackend::math && at::globalContext().userEnabledMathSDP()) return backend;
    const auto* const fused = std::ranges::find(fused_backends, backend, &FusedBackend::backend);
    if (fused == fused_backends.end() || !(at::globalContext().*fused->is_enabled)()) continue;
    std::string_view need = unmet_by_any_fused_kernel(request);
    if (need.empty()) need = fused->unmet_need(request);
    if (need.empty()) return backend;
    reasons += c10::str(" ", fused->name, " attention needs ", need, ".");
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.", reasons,
              " The other backends are switched off.");
}

}  // namespace amp_regress
