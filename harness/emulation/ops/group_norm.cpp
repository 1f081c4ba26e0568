// After group_norm_kernel.cu in PyTorch.
#include "harness/emulation/ops/group_norm.h"

#include <ATen/ATen.h>

#include "harness/dispatch/op_hook.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/torch_release.h"

namespace amp_regress {
namespace {

// fp64 holds the product exactly, which leaves one rounding that matters.
at::Tensor fused_multiply_add(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
  return (a.to(at::kDouble) * b).add_(c).to(at::kFloat);
}

bool normalise_groups(const OpCall& call) {
  const at::Tensor input = tensor_named(call, "input");
  const at::Tensor weight = tensor_named(call, "weight");
  const at::Tensor bias = tensor_named(call, "bias");
  const at::ScalarType type = input.scalar_type();
  const auto differs = [&](const at::Tensor& x) { return x.defined() && x.scalar_type() != type; };
  if (!can_emulate(input) || !is_low_precision(type) || input.numel() == 0 || differs(weight) ||
      differs(bias)) {
    return false;
  }
  const PlainOps plain;
  const std::int64_t groups = call.find("group")->toInt();
  const std::int64_t positions = call.find("HxW")->toInt();
  const at::Tensor x =
      input.to(at::kFloat).contiguous().view({call.find("N")->toInt(), groups, -1, positions});
  // In fp16, an eps below 3e-8 is 0.
  const at::Tensor eps = rounded_to(type, at::scalar_tensor(call.find("eps")->toDouble()));
  const auto [variance, exact_mean] =
      at::var_mean(x, at::IntArrayRef{2, 3}, /*unbiased=*/false, /*keepdim=*/true);
  // The backward pass gets rounded statistics. Before PyTorch 2.13, this one uses those too.
  const at::ScalarType kept_as = is_torch_since(13) ? at::kFloat : type;
  const at::Tensor mean = rounded_to(kept_as, exact_mean);
  const at::Tensor inverse_deviation = rounded_to(kept_as, (variance + eps).rsqrt());

  const auto per_channel = [&](const at::Tensor& parameter, double otherwise) {
    return parameter.defined() ? parameter.to(at::kFloat).reshape({groups, -1, 1})
                               : at::scalar_tensor(otherwise, at::kFloat);
  };
  at::Tensor y;
  if (positions == 1 || (!weight.defined() && !bias.defined())) {
    y = fused_multiply_add((x - mean) * inverse_deviation, per_channel(weight, 1),
                           per_channel(bias, 0));
  } else {
    const at::Tensor gain = inverse_deviation * per_channel(weight, 1);
    y = fused_multiply_add(x, gain, fused_multiply_add(-gain, mean, per_channel(bias, 0)));
  }
  call.finish({at::empty_like(input).copy_(y.view(input.sizes())), mean.flatten(1).to(type),
               inverse_deviation.flatten(1).to(type)});
  return true;
}

}  // namespace

const CudaKernels& group_norm_kernels() {
  static const CudaKernels kernels{{"native_group_norm", normalise_groups}};
  return kernels;
}

}  // namespace amp_regress
