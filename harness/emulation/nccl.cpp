#include "harness/emulation/nccl.h"

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroup.hpp>)

#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <functional>
#include <vector>

#include "harness/dispatch/collectives.h"
#include "harness/dispatch/op_hook.h"

namespace amp_regress {
namespace {

// Unlike IValue::toCustomClass, this needs none of c10d's symbols.
template <typename Class>
const Class& object_in(const c10::IValue& value) {
  return static_cast<const Class&>(*value.toObjectRef().getSlot(0).toCapsule());
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  std::vector<at::Tensor> all;
  for (const c10::IValue& item : value.toListRef()) {
    for (const at::Tensor& tensor : tensors_in(item)) all.push_back(tensor);
  }
  return all;
}

using Change = std::function<at::Tensor(const at::Tensor&)>;

c10::IValue changed(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return change(value.toTensor());
  const c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, changed(list.get(i), change));
  return list;
}

// NCCL's hostToDevRedOp turns an average of floating-point values into a pre-multiplied sum.
std::optional<double> factor_of(const c10d::ReduceOp& op, const c10d::ProcessGroup& group) {
  if (op.op_ == c10d::ReduceOp::AVG) return 1.0 / group.getSize();
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM || !op.supplement_) return std::nullopt;
  const auto& given = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return given.tensor_factor.defined() ? given.tensor_factor.item<double>() : given.double_factor;
}

// One of c10d's own ops. Ahead of the group stand its outputs and its inputs, or one for both.
class Collective {
 public:
  Collective(const OpCall& call, int group_at)
      : call_(call),
        group_(object_in<c10d::ProcessGroup>(call.arguments()[group_at])),
        operands_(call.arguments().first(group_at)),
        outputs_(operands_.front()) {}

  void run() {
    const std::string_view name = base_name(call_.schema());
    const bool gathers_lists = name == "allgather";
    bool divides = false;
    {
      const PlainOps plain;
      if (name == "reduce" && call_.find("root_rank")->toInt() != group_.getRank()) {
        change_all([](const at::Tensor& x) { return x.clone(); });  // gloo leaves partial sums.
      }
      if (name == "_allgather_base" || name == "_reduce_scatter_base" ||
          name.ends_with("_tensor_coalesced")) {
        // NCCL goes by the number of elements, so it also stacks along a new axis.
        change_all([](const at::Tensor& x) { return x.is_contiguous() ? x.view(-1) : x; });
      }
      if (call_.find("reduce_op") != nullptr) {
        divides = reduce_as_sum();
      } else {
        change_all(fp8_as_bytes);
      }
    }
    const std::vector<at::Tensor> written = tensors_in(operands_.front());
    const bool is_padded = gathers_lists && pad_to_one_size(written);
    const std::vector<at::Tensor> filled = tensors_in(operands_.front());
    const int ranks = group_.getSize();
    call_.run();
    if (call_.results().size() == 2) call_.results()[0] = outputs_;
    if (!divides && !is_padded) return;
    wait_for_collective(call_);
    const PlainOps plain;
    for (std::size_t i = 0; i < written.size(); ++i) {
      divides ? written[i].div_(ranks, "trunc")
              : written[i].copy_(filled[i].narrow(0, 0, written[i].numel()).view_as(written[i]));
    }
  }

 private:
  static at::Tensor fp8_as_bytes(const at::Tensor& x) {
    return x.is_floating_point() && x.element_size() == 1 ? x.view(at::kByte) : x;
  }

  void change_all(const Change& change) {
    for (c10::IValue& operand : operands_) operand = changed(operand, change);
  }

  // Scales the inputs, or returns true for an average of integers, whose sum is divided afterwards.
  bool reduce_as_sum() {
    c10::IValue& op = *call_.find("reduce_op");
    const std::vector<at::Tensor> inputs = tensors_in(operands_.back());
    const auto factor =
        op.isObject() ? factor_of(object_in<c10d::ReduceOp>(op), group_) : std::nullopt;
    if (!factor || inputs.empty()) return false;
    const bool of_integers = !inputs.front().is_floating_point() && !inputs.front().is_complex();
    if (of_integers && object_in<c10d::ReduceOp>(op).op_ != c10d::ReduceOp::AVG) return false;
    op = c10::make_intrusive<c10d::ReduceOp>(c10d::ReduceOp::SUM);
    if (of_integers) return true;
    operands_.back() = changed(operands_.back(), [&](const at::Tensor& x) {
      const at::Tensor rounded = at::scalar_tensor(*factor, x.scalar_type());
      return operands_.size() == 1 ? x.mul_(rounded) : x * rounded;
    });
    return false;
  }

  // Each rank may give NCCL a tensor of another shape.
  bool pad_to_one_size(const std::vector<at::Tensor>& outputs) {
    std::int64_t longest = 0;
    for (const at::Tensor& output : outputs) longest = std::max(longest, output.numel());
    const auto is_like_first = [&](const at::Tensor& x) { return x.sizes() == outputs[0].sizes(); };
    if (std::ranges::all_of(outputs, is_like_first)) return false;
    const PlainOps plain;
    change_all([&](const at::Tensor& x) {
      return at::constant_pad_nd(x.reshape(-1), {0, longest - x.numel()}).contiguous();
    });
    return true;
  }

  const OpCall& call_;
  const c10d::ProcessGroup& group_;
  std::span<c10::IValue> operands_;
  c10::IValue outputs_;
};

}  // namespace

void run_collective_as_nccl(const OpCall& call) {
  const auto group_at = call.schema().argumentIndexWithName("process_group");
  if (!group_at || *group_at == 0) return call.run();
  Collective(call, *group_at).run();
}

}  // namespace amp_regress

#else

void amp_regress::run_collective_as_nccl(const OpCall& call) { call.run(); }

#endif
