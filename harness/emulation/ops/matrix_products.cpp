#include "harness/emulation/ops/matrix_products.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <utility>

#include "harness/arithmetic/matmul.h"
#include "harness/arithmetic/threads.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/rounding_variant.h"

namespace amp_regress {
namespace {

MatrixView matrix_in(const at::Tensor& batch, std::int64_t index) {
  return {.elements = elements_of(batch, index * batch.stride(0)),
          .rows = batch.size(1),
          .columns = batch.size(2),
          .row_stride = batch.stride(1),
          .column_stride = batch.stride(2)};
}

std::pair<int, int> operand_ranks(std::string_view op) {
  if (op.ends_with("bmm")) return {3, 3};
  if (op.ends_with("mv")) return {2, 1};
  if (op.ends_with("dot")) return {1, 1};
  return {2, 2};
}

void check_operands(const OpCall& call, const at::Tensor& a, const at::Tensor& b) {
  const std::string& op = call.schema().name();
  const auto [rank_a, rank_b] = operand_ranks(base_name(call.schema()));
  TORCH_CHECK(a.dim() == rank_a && b.dim() == rank_b, op, " needs a ", rank_a, "-D and a ", rank_b,
              "-D tensor, but got ", a.sizes(), " and ", b.sizes());
  const bool is_batched = rank_a == 3;
  TORCH_CHECK(a.size(-1) == b.size(is_batched ? 1 : 0) && (!is_batched || a.size(0) == b.size(0)),
              op, ": shapes ", a.sizes(), " and ", b.sizes(), " cannot be multiplied");
  TORCH_CHECK(a.scalar_type() == b.scalar_type() && can_emulate(a), op,
              " needs operands of the same floating dtype, but got ", a.scalar_type(), " and ",
              b.scalar_type());
}

at::Tensor product_of_any_rank(const at::Tensor& a, const at::Tensor& b) {
  const Emulation& emulation = *Emulation::current();
  if (b.dim() == 1) {
    // cuBLAS has no TF32 mode for products with a vector.
    const Arithmetic arithmetic =
        arithmetic_for(emulation.profile(), Operation::matrix_product, storage_of(a.scalar_type()));
    const at::Tensor rows = a.dim() == 1 ? a.unsqueeze(0) : a;
    return batched_product(arithmetic, rows.unsqueeze(0), b.unsqueeze(0).unsqueeze(2))
        .view(a.sizes().slice(0, a.dim() - 1));
  }
  const Arithmetic arithmetic = emulation.arithmetic(Operation::matrix_product, a.scalar_type());
  if (a.dim() == 3) return batched_product(arithmetic, a, b);
  return batched_product(arithmetic, a.unsqueeze(0), b.unsqueeze(0)).squeeze(0);
}

// cuBLAS computes alpha * sum + beta * addend in fp32, and never reads the addend when beta is 0.
void add_scaled(const OpCall& call, at::Tensor& sums, const at::Tensor& addend) {
  TORCH_CHECK(at::is_expandable_to(addend.sizes(), sums.sizes()), call.schema().name(),
              ": a tensor of shape ", addend.sizes(), " cannot be added to a product of shape ",
              sums.sizes());
  const double alpha = call.find("alpha")->toScalar().toDouble();
  const double beta = call.find("beta")->toScalar().toDouble();
  if (alpha != 1) sums.mul_(alpha);
  if (beta != 0) sums.add_(addend.to(at::kFloat), beta);
}

// A linear layer's, in fp32. It is undefined for any other addend.
at::Tensor plain_bias(const OpCall& call, std::int64_t columns) {
  const at::Tensor& addend = call.arguments()[0].toTensor();
  const bool is_plain = base_name(call.schema()) == "addmm" && addend.dim() == 1 &&
                        addend.size(0) == columns && call.find("alpha")->toScalar().equal(1) &&
                        call.find("beta")->toScalar().equal(1);
  return is_plain ? addend.to(at::kFloat).contiguous() : at::Tensor();
}

// Threads take whole matrices where there are enough, and else share each one.
void for_each_pair(const at::Tensor& a, const at::Tensor& b, const auto& multiply) {
  const at::Tensor left = vary_order(a, 2);
  const at::Tensor right = vary_order(b, 1);
  const std::int64_t sums_in_each = a.size(1) * b.size(2);
  if (sums_in_each == 0) return;
  const int threads = threads_for(static_cast<double>(a.numel()) * static_cast<double>(b.size(2)));
  share_out(a.size(0), a.size(0) >= threads ? threads : 1, [&](std::int64_t i) {
    multiply(matrix_in(left, i), matrix_in(right, i), i * sums_in_each);
  });
}

// Rounds each sum as it is written, so no fp32 tensor is needed.
at::Tensor rounded_product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                           at::ScalarType type) {
  if (a.dim() == 2) return rounded_product(a.unsqueeze(0), b.unsqueeze(0), bias, type).squeeze_(0);
  const Arithmetic arithmetic =
      Emulation::current()->arithmetic(Operation::matrix_product, a.scalar_type());
  const at::Tensor result = at::empty({a.size(0), a.size(1), b.size(2)}, a.options().dtype(type));
  auto* const data = static_cast<std::uint16_t*>(result.mutable_data_ptr());
  const float* const column_bias = bias.defined() ? bias.const_data_ptr<float>() : nullptr;
  for_each_pair(a, b, [&](const MatrixView& left, const MatrixView& right, std::int64_t first) {
    rounded_matmul(arithmetic, left, right, {data + first, storage_of(type), column_bias});
  });
  return result;
}

}  // namespace

at::Tensor batched_product(const Arithmetic& arithmetic, const at::Tensor& a, const at::Tensor& b,
                           const at::Tensor& start) {
  at::Tensor sums = at::empty({a.size(0), a.size(1), b.size(2)}, a.options().dtype(at::kFloat));
  if (start.defined()) sums.copy_(start);
  if (a.size(2) == 0) return start.defined() ? sums : sums.zero_();
  auto* const data = sums.mutable_data_ptr<float>();
  for_each_pair(a, b, [&](const MatrixView& left, const MatrixView& right, std::int64_t first) {
    matmul(arithmetic, left, right, data + first, start.defined() ? Start::output : Start::zero);
  });
  return sums;
}

void emulate_product(const OpCall& call) {
  const bool adds = call.find("beta") != nullptr;
  at::Tensor a = call.arguments()[adds ? 1 : 0].toTensor();
  at::Tensor b = call.arguments()[adds ? 2 : 1].toTensor();
  check_operands(call, a, b);
  const c10::IValue* const out_dtype = call.find("out_dtype");
  const at::ScalarType type = out_dtype != nullptr ? out_dtype->toScalarType() : a.scalar_type();

  if (base_name(call.schema()) == "addbmm") {  // One sum, over the batch and the inner axis.
    a = a.transpose(0, 1).flatten(1);
    b = b.flatten(0, 1);
  }
  const at::Tensor addend = adds ? call.arguments()[0].toTensor() : at::Tensor();
  TORCH_CHECK(!adds || addend.scalar_type() == type || addend.scalar_type() == a.scalar_type(),
              call.schema().name(), " cannot add ", addend.scalar_type(), " to a product of ",
              a.scalar_type());
  if (is_low_precision(type) && b.dim() > 1 && a.size(-1) > 0) {
    const at::Tensor bias = adds ? plain_bias(call, b.size(-1)) : at::Tensor();
    if (!adds || bias.defined()) return call.finish({rounded_product(a, b, bias, type)});
  }
  at::Tensor sums = product_of_any_rank(a, b);
  if (adds) add_scaled(call, sums, addend);
  if (const c10::IValue* const use_gelu = call.find("use_gelu")) {
    sums = use_gelu->toBool() ? at::gelu(sums, "tanh") : at::relu(sums);
  }
  call.finish({sums.to(type)});
}

}  // namespace amp_regress
