// Unlike cuBLAS, a Triton kernel hands its running sum to the Tensor Cores, and does not round fp32
// to TF32 first, so they ignore the last 13 bits. Both can be read from the PTX that it compiles
// to.
#include "harness/emulation/ops/block_product.h"

#include <ATen/ATen.h>

#include "harness/dispatch/kernel_body.h"
#include "harness/dispatch/op_hook.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/ops/matrix_products.h"

namespace amp_regress {
namespace {

at::Tensor cut_to_tf32(const at::Tensor& values) {
  constexpr std::int32_t kept_bits = -(1 << 13);
  return values.view(at::kInt).bitwise_and(kept_bits).view(at::kFloat);
}

std::optional<Arithmetic> block_arithmetic(at::ScalarType a, at::ScalarType b, at::ScalarType sum) {
  const Emulation& emulation = *Emulation::current();
  if (a == at::kFloat) return emulation.arithmetic(Operation::matrix_product, a);
  if (!is_fp8(a))
    return instruction_arithmetic(emulation.profile(), storage_of(a), storage_of(sum));
  return fp8_arithmetic(emulation.profile(), storage_of(a), storage_of(b), Accumulation::fast);
}

bool multiply_blocks(const OpCall& call) {
  if (!KernelBody::current().is_running) return false;
  const at::Tensor start = call.arguments()[0].toTensor();
  at::Tensor a = call.arguments()[1].toTensor();
  at::Tensor b = call.arguments()[2].toTensor();
  if (a.scalar_type() == at::kDouble) return false;
  const auto arithmetic = block_arithmetic(a.scalar_type(), b.scalar_type(), start.scalar_type());
  TORCH_CHECK(arithmetic, "tl.dot: this GPU cannot sum products of ", a.scalar_type(), " in ",
              start.scalar_type());
  const PlainOps plain;
  if (arithmetic->input == Format::tf32) {
    a = cut_to_tf32(a);
    b = cut_to_tf32(b);
  }
  call.finish({batched_product(*arithmetic, a, b, start).to(start.scalar_type())});
  return true;
}

}  // namespace

const CudaKernels& block_product_kernels() {
  static const CudaKernels kernels{{"baddbmm", multiply_blocks}};
  return kernels;
}

}  // namespace amp_regress
