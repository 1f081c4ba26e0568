#include "harness/diagnosis/observed/observed_op.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/collectives.h"
#include "harness/dispatch/lasting_schema.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// An optimiser changes large fp32 tensors in place many times a step, and copies would be costly.
constexpr std::int64_t largest_fp32_copy = 1 << 14;

template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isTensorList()) {
    for (const c10::IValue& item : value.toListRef()) visit(item.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensorList()) for_each_tensor(item, visit);
    }
  }
}

// c10d's schemas do not mark what they write. It is their first argument, which they also return.
bool writes_unmarked(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("c10d::") && is_collective(schema);
}

bool writes_argument(const c10::FunctionSchema& schema, std::size_t index) {
  return is_written(schema.arguments()[index]) || (index == 0 && writes_unmarked(schema));
}

// Fused attention keeps this for its backward pass, and CUDA's kernels pad it with infinities.
bool is_attention_statistic(const c10::Argument& argument) {
  return argument.name().ends_with("sumexp");
}

// Whether the op takes only the argument's shape and type, or overwrites it unseen.
bool ignores_values(const c10::FunctionSchema& schema, std::size_t index) {
  constexpr std::array<std::string_view, 9> overwriting{
      "bernoulli", "copy", "exponential", "fill", "normal", "random", "set", "uniform", "zero"};
  const c10::Argument& argument = schema.arguments()[index];
  const std::string_view name = base_name(schema);
  if (argument.is_out()) return true;
  if (index != 0) return false;
  if (writes_unmarked(schema)) return argument.name().starts_with("output");
  return name.starts_with("new_") || name.ends_with("_like") || has_word(name, "resize") ||
         (is_written(argument) &&
          std::ranges::any_of(overwriting, [&](auto word) { return name.ends_with(word); }) &&
          !has_word(name, "masked") && !has_word(name, "index"));
}

// What the op wrote in place, then what else it returned.
std::vector<Operand> outputs_of(const c10::FunctionSchema& schema,
                                std::span<const c10::IValue> arguments,
                                std::span<const c10::IValue> results) {
  std::vector<Operand> outputs;
  const auto add = [&](const c10::IValue& value, bool written) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (is_watchable(tensor)) outputs.push_back({.tensor = tensor, .is_written = written});
    });
  };
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (writes_argument(schema, i)) add(arguments[i], true);
  }
  if (writes_unmarked(schema)) return outputs;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const c10::Argument& result = schema.returns()[i];
    if (!is_written(result) && !is_attention_statistic(result)) add(results[i], false);
  }
  return outputs;
}

}  // namespace

const ValueRange& Operand::range() const {
  if (!known_range) known_range = range_of(earlier.defined() ? earlier : tensor);
  return *known_range;
}

ObservedOp::ObservedOp(const OpCall& call, bool may_wait)
    : op_(call.op),
      schema_(&lasting_schema(call.op)),
      arguments_(call.arguments().begin(), call.arguments().end()),
      may_wait_(may_wait) {
  const c10::FunctionSchema& schema = *schema_;
  const auto& returns = schema.returns();
  is_view_ = (!returns.empty() && returns[0].alias_info() != nullptr && !is_written(returns[0])) ||
             base_name() == "_unsafe_view" || op_.hasTag(at::Tag::inplace_view);
  is_collective_ = amp_regress::is_collective(schema);
  if (is_point_to_point(schema)) return;  // Its tensors are seen when they are next used.
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (ignores_values(schema, i) || is_attention_statistic(argument)) continue;
    for_each_tensor(arguments_[i], [&](const at::Tensor& tensor) {
      if (!is_watchable(tensor)) return;
      Operand& input = inputs_.emplace_back(argument.name(), tensor, writes_argument(schema, i));
      if (!input.is_written || is_view_) return;
      if (is_low_precision(tensor.scalar_type()) || tensor.numel() <= largest_fp32_copy) {
        input.earlier = tensor.clone();
      } else if (may_wait_ || tensor.is_cpu()) {
        input.known_range = range_of(tensor);
      }
    });
  }
}

void ObservedOp::finish(const OpCall& call) {
  if (is_view_ || is_point_to_point(schema())) return;
  if (is_collective_) wait_for_collective(call);
  outputs_ = outputs_of(schema(), arguments_, call.results());
  only_inspects_ = outputs_.empty() && std::ranges::none_of(call.results(), [](const auto& result) {
                     return result.isTensor() && result.toTensor().defined() &&
                            result.toTensor().scalar_type() != at::kBool;
                   });
  // A copy to the host may still be on its way, and reading its source's range waits for it.
  if (may_wait_ && !outputs_.empty() && outputs_[0].tensor.is_cpu() && !inputs_.empty() &&
      !inputs_[0].tensor.is_cpu()) {
    inputs_[0].known_range = range_of(inputs_[0].tensor);
  }
  // Fresh memory holds anything, and a leftover NaN would pass for a fault.
  if (has_word(base_name(), "empty")) {
    for (const Operand& output : outputs_) output.tensor.zero_();
    outputs_.clear();
  }
}

std::vector<double> ObservedOp::numbers() const {
  std::vector<double> numbers;
  for (const c10::IValue& argument : arguments_) {
    if (argument.isDouble()) numbers.push_back(argument.toDouble());
  }
  return numbers;
}

const Operand* ObservedOp::input(std::string_view name) const {
  const auto found = std::ranges::find(inputs_, name, &Operand::name);
  return found == inputs_.end() ? nullptr : &*found;
}

double ObservedOp::multiply_adds() const {
  constexpr std::array<std::string_view, 7> products{"addmm", "addmv", "baddbmm", "bmm",
                                                     "dot",   "mm",    "mv"};
  if (outputs_.empty() || inputs_.size() < 2) return 0;
  const auto results = static_cast<double>(outputs_[0].tensor.numel());
  if (is_scaled_product()) return results * static_cast<double>(inputs_[0].tensor.size(-1));
  if (std::ranges::count(products, base_name()) != 0) {
    const Operand& left = inputs_[inputs_.size() - 2];
    const bool is_addend = base_name().find("add") != std::string_view::npos &&
                           left.name == "self";  // A factor is sparse.
    return is_addend ? 0 : results * static_cast<double>(left.tensor.size(-1));
  }
  if (!base_name().ends_with("convolution")) return 0;
  const auto transposed = schema().argumentIndexWithName("transposed");
  const bool spreads = transposed && arguments_[*transposed].toBool();
  const at::Tensor& weight = inputs_[1].tensor;
  return (spreads ? static_cast<double>(inputs_[0].tensor.numel()) : results) *
         static_cast<double>(weight.numel()) / static_cast<double>(weight.size(0));
}

bool ObservedOp::is_scaled_product() const {
  return name().starts_with("aten::_scaled_mm") || name().starts_with("aten::_scaled_grouped_mm");
}

std::vector<at::Tensor> ObservedOp::outputs_in(at::ScalarType wider) const {
  const auto is_lost = [](const Operand& in) { return in.is_written && !in.earlier.defined(); };
  const bool is_foreign = !name().starts_with("aten::");  // It may talk to other processes.
  if (is_foreign || has_stand_ins_ || is_scaled_product() ||
      op_.hasTag(at::Tag::nondeterministic_seeded) || std::ranges::any_of(inputs_, is_lost)) {
    return {};
  }
  const auto widen = [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (!is_watchable(tensor)) return tensor.clone();
    const auto written = std::ranges::find_if(
        inputs_, [&](const Operand& in) { return in.is_written && in.tensor.is_same(tensor); });
    return (written == inputs_.end() ? tensor : written->earlier).to(wider, false, /*copy=*/true);
  };
  torch::jit::Stack stack = arguments_;
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const std::string& argument = schema().arguments()[i].name();
    if (stack[i].isTensor()) {
      stack[i] = widen(stack[i].toTensor());
    } else if (stack[i].isTensorList()) {
      std::vector<at::Tensor> list = stack[i].toTensorVector();
      std::ranges::transform(list, list.begin(), widen);
      stack[i] = list;
    } else if (argument.ends_with("dtype") && (!stack[i].isNone() || inputs_.empty())) {
      stack[i] = c10::IValue(static_cast<std::int64_t>(wider));
    } else if (argument == "half_to_float") {
      stack[i] = false;
    }
  }
  const torch::jit::Stack arguments = stack;
  try {
    op_.callBoxed(stack);
  } catch (const c10::Error&) {
    return {};  // Such as a kernel for low precision alone.
  }
  std::vector<at::Tensor> tensors;
  for (Operand& output : outputs_of(schema(), arguments, stack)) {
    tensors.push_back(std::move(output.tensor));
  }
  if (tensors.size() != outputs_.size()) tensors.clear();
  return tensors;
}

ObservedOp ObservedOp::on_stand_ins(
    const std::function<at::Tensor(const at::Tensor&)>& stand_in_for) const {
  ObservedOp copy = *this;
  copy.has_stand_ins_ = true;
  for (c10::IValue& argument : copy.arguments_) {
    if (argument.isPtrType()) argument = c10::IValue();
  }
  for (auto* const operands : {&copy.inputs_, &copy.outputs_}) {
    for (Operand& operand : *operands) {
      operand.tensor = stand_in_for(operand.tensor);
      operand.earlier = at::Tensor();
    }
  }
  return copy;
}

Fault ObservedOp::fault(Site site, FaultKind kind, const Operand& output) const {
  Fault fault{.site = std::move(site),
              .kind = kind,
              .result = facts_of("result", output.tensor, output.range()),
              .limit = largest_value_of(output.tensor.scalar_type())};
  // A foreach op has a list for each argument, and only one entry of each went into this output.
  const auto position = [](const std::vector<Operand>& all, const Operand& one) {
    return std::count_if(all.data(), &one,
                         [&](const Operand& other) { return other.name == one.name; });
  };
  const bool is_foreach = has_word(base_name(), "foreach");
  for (const Operand& input : inputs_) {
    if (is_foreach && position(inputs_, input) != position(outputs_, output)) continue;
    fault.inputs.push_back(facts_of(std::string(input.name), input.tensor, input.range()));
  }
  return fault;
}

}  // namespace amp_regress
