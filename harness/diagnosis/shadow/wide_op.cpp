#include "harness/diagnosis/shadow/wide_op.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <limits>
#include <ranges>

#include "harness/diagnosis/shadow/twins.h"
#include "harness/diagnosis/shadow/wide_attention.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/placement.h"

namespace amp_regress {
namespace {

bool is_narrow_type(at::ScalarType type) { return is_low_precision(type) || is_fp8(type); }

c10::IValue with_tensors(const c10::IValue& value,
                         const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isTensorList()) return value;
  std::vector<at::Tensor> list = value.toTensorVector();
  std::ranges::transform(list, list.begin(), replace);
  return list;
}

// In values. A vocabulary's matrix would take gigabytes in fp32, and long to fault in.
constexpr std::int64_t largest_widened_weight = 1 << 22;

// `values` times a narrow `weight`, of which only a slice along its memory is ever in fp32.
at::Tensor product_by_slices(const at::Tensor& values, const at::Tensor& weight) {
  const bool by_terms = weight.stride(0) > weight.stride(1);
  const std::int64_t axis = by_terms ? 0 : 1;
  const std::int64_t step =
      std::max<std::int64_t>(1, largest_widened_weight / weight.size(1 - axis));
  at::Tensor product = at::zeros({values.size(0), weight.size(1)}, values.options());
  for (std::int64_t first = 0; first < weight.size(axis); first += step) {
    const at::Tensor part = widened(weight.slice(axis, first, first + step));
    if (by_terms) {
      product.addmm_(values.slice(1, first, first + step), part);
    } else {
      product.slice(1, first, first + step).addmm_(values, part);
    }
  }
  return product;
}

c10::IValue eps_of_fp32_for(const c10::IValue& argument) {
  constexpr double eps = std::numeric_limits<float>::epsilon();
  return argument.isTensor() ? c10::IValue(at::full({}, eps, at::kFloat)) : eps;
}

// Batch norm writes its running statistics, although its schema says that it only reads them.
bool may_be_written(const c10::Argument& argument) {
  return is_written(argument) || argument.name().starts_with("running_");
}

}  // namespace

void visit_each_tensor(const c10::IValue& value,
                       const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor()) return visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) visit_each_tensor(item, visit);
}

WideOp::WideOp(const ObservedOp& op, const OpCall& call)
    : handle_(call.op), op_(op), traits_(traits_of(call.op, op.schema())) {
  // c10d's schemas do not mark what they write, which is their first argument.
  const bool writes_first = op.name().starts_with("c10d::");
  for (std::size_t i = 0; i < op.arguments().size(); ++i) {
    const bool writes = is_written(op.schema().arguments()[i]) || (i == 0 && writes_first);
    visit_each_tensor(op.arguments()[i], [&](const at::Tensor& tensor) {
      if (writes) results_.push_back(tensor);
      if (reads(i) && can_have_twin(tensor)) inputs_.push_back(tensor);
    });
  }
  written_ = results_.size();
  wide_inputs_.resize(inputs_.size());
}

bool WideOp::reads(std::size_t index) const {
  const c10::Argument& formal = op_.schema().arguments()[index];
  return traits_.treatment != Treatment::fresh && !formal.is_out() &&
         (index != 0 || !traits_.ignores_first) &&
         (!traits_.self_decides || formal.name() != "self");
}

void WideOp::keep_inputs() {
  has_kept_inputs_ = true;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const auto overwrites = [&](const at::Tensor& result) {
      return result.defined() && result.has_storage() && result.is_alias_of(inputs_[i]);
    };
    if (std::ranges::none_of(results_, overwrites)) continue;
    const at::Tensor wide = widened(inputs_[i]);
    wide_inputs_[i] = wide.is_same(inputs_[i]) ? wide.clone() : wide;
  }
}

void WideOp::finish(const OpCall& call) {
  for (std::size_t i = 0; i < call.results().size(); ++i) {
    if (is_written(op_.schema().returns()[i])) continue;
    const c10::IValue& result = call.results()[i];
    if (result.isNone()) results_.emplace_back();
    visit_each_tensor(result, [&](const at::Tensor& tensor) { results_.push_back(tensor); });
  }
}

at::Tensor WideOp::real_input(const at::Tensor& input) {
  const auto found =
      std::ranges::find_if(inputs_, [&](const at::Tensor& one) { return one.is_same(input); });
  if (found == inputs_.end()) return widened(input);
  at::Tensor& wide = wide_inputs_[found - inputs_.begin()];
  if (!wide.defined()) wide = widened(input);
  return wide;
}

const c10::IValue& WideOp::argument(std::string_view name) const {
  static const c10::IValue none;
  const auto index = op_.schema().argumentIndexWithName(name);
  return index ? op_.arguments()[*index] : none;
}

bool WideOp::uses_tf32() const {
  if (!traits_.product || inputs_.empty() || inputs_[0].scalar_type() != at::kFloat) return false;
  if (inputs_[0].is_cpu()) {
    const Emulation* const emulation = Emulation::current();
    return emulation != nullptr && is_on_gpu(place_of(inputs_[0])) &&
           emulation->arithmetic(*traits_.product, at::kFloat).input == Format::tf32;
  }
  const auto kind =
      traits_.product == Operation::convolution ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) ==
         at::Float32Precision::TF32;
}

std::optional<Format> WideOp::rounding() const {
  if (traits_.treatment == Treatment::move || traits_.treatment == Treatment::ranking) return {};
  for (const at::Tensor& result : results_) {
    if (!result.defined() || !is_narrow_type(result.scalar_type())) continue;
    const bool only_copies = traits_.treatment == Treatment::cast && !inputs_.empty() &&
                             inputs_[0].scalar_type() == result.scalar_type();
    if (!only_copies) return storage_of(result.scalar_type());
  }
  return uses_tf32() ? std::optional(Format::tf32) : std::nullopt;
}

bool WideOp::is_eps_of_bf16(std::size_t index) const {
  const std::string& name = op_.schema().arguments()[index].name();
  if (name != "eps" && (traits_.role != Role::add || name != "other") &&
      (traits_.role != Role::clamp || name != "min")) {
    return false;
  }
  const double eps = std::numeric_limits<at::BFloat16>::epsilon();
  const c10::IValue& value = op_.arguments()[index];
  if (!value.isTensor()) return value.isDouble() && value.toDouble() == eps;
  const at::Tensor& number = value.toTensor();
  if (!number.defined() || !number.unsafeGetTensorImpl()->is_wrapped_number() ||
      number.scalar_type() != at::kDouble || *number.const_data_ptr<double>() != eps) {
    return false;
  }
  // 1/128 is also half a pixel of 64. An eps is called so, or is added to a statistic of each row.
  const SourceReader& reader = source_reader();
  return (!inputs_.empty() && inputs_[0].dim() > 1 && inputs_[0].size(-1) == 1) ||
         reader.text_of(reader.current().source).find("eps") != std::string::npos;
}

bool WideOp::takes_eps_of_bf16() const {
  return std::ranges::any_of(std::views::iota(std::size_t{0}, op_.arguments().size()),
                             [&](std::size_t index) { return is_eps_of_bf16(index); });
}

bool WideOp::builds_graph() const {
  return at::GradMode::is_enabled() && std::ranges::any_of(inputs_, &at::Tensor::requires_grad);
}

bool WideOp::leaves_gpu() const {
  return !inputs_.empty() && inputs_.back().is_cuda() && results_[0].defined() &&
         results_[0].is_cpu();
}

bool WideOp::hides_dropout() const {
  return traits_.treatment == Treatment::attention && argument("dropout_p").toDouble() > 0;
}

Ranking WideOp::ranking() const {
  const c10::IValue& order = argument(traits_.name == "topk" ? "largest" : "descending");
  return {.axis = argument("dim").toOptional<std::int64_t>(),
          .takes_largest = order.isBool() ? order.toBool() : traits_.name.ends_with("max")};
}

at::Tensor WideOp::picks_from(const at::Tensor& values) const {
  const std::int64_t axis = ranking().axis.value_or(0);
  const at::Tensor& indices = results_.at(1);
  if (indices.dim() == values.dim()) return values.gather(axis, indices);
  return values.gather(axis, indices.unsqueeze(axis)).squeeze(axis);
}

std::vector<at::Tensor> WideOp::scaled_product_of(const torch::jit::Stack& stack) const {
  const auto scaled = [&](std::size_t side) {
    const at::Tensor& scale = stack[side + 2].toTensor();
    const bool is_by_lines = scale.dim() == 2 && scale.size(side == 0 ? 1 : 0) == 1;
    TORCH_CHECK(scale.scalar_type() == at::kFloat && (scale.numel() == 1 || is_by_lines),
                "scales by blocks are not followed");
    return stack[side].toTensor() * scale;
  };
  TORCH_CHECK(!is_fp8(results_[0].scalar_type()), "a product that gives fp8 is not followed");
  const at::Tensor product = scaled(0).mm(scaled(1));
  const bool has_bias = stack[4].isTensor() && stack[4].toTensor().defined();
  return {has_bias ? product + stack[4].toTensor() : product};
}

// For the products that take an `out_dtype`, which have no kernel on the CPU.
at::Tensor WideOp::plain_product_of(const torch::jit::Stack& stack) const {
  if (argument("beta").isNone()) return stack[0].toTensor().matmul(stack[1].toTensor());
  const at::Tensor product =
      stack[1].toTensor().matmul(stack[2].toTensor()).mul_(argument("alpha").toScalar());
  const at::Scalar beta = argument("beta").toScalar();
  return beta.equal(0) ? product : product.add(stack[0].toTensor(), beta);
}

std::vector<at::Tensor> WideOp::call_on(torch::jit::Stack stack) const {
  const c10::FunctionSchema& schema = op_.schema();
  // cuDNN's TF32 can only be switched off for all threads, and fp64 avoids it too.
  if (traits_.product == Operation::convolution && !inputs_[0].is_cpu()) {
    for (c10::IValue& value : stack) {
      value = with_tensors(value, [](const at::Tensor& one) {
        return can_have_twin(one) ? one.to(at::kDouble) : one;
      });
    }
  }
  std::vector<at::Tensor> results;
  const auto add = [&](const at::Tensor& tensor) { results.push_back(tensor); };
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (is_written(schema.arguments()[i])) visit_each_tensor(stack[i], add);
  }
  handle_.callBoxed(stack);
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (is_written(schema.returns()[i])) continue;
    stack[i].isNone() ? add({}) : visit_each_tensor(stack[i], add);
  }
  return results;
}

bool WideOp::multiplies_by_large_weight() const {
  return traits_.name == "mm" && written_ == 0 && inputs_.size() == 2 &&
         is_narrow_type(inputs_[1].scalar_type()) && inputs_[1].numel() > largest_widened_weight;
}

// After `torch.set_default_dtype(torch.bfloat16)`, `linspace` and a division of integers give bf16.
bool WideOp::has_default_dtype() const {
  return written_ == 0 && !results_.empty() && results_[0].defined() &&
         is_low_precision(results_[0].scalar_type()) && argument("dtype").isNone() &&
         std::ranges::none_of(
             inputs_,
             [](const at::Tensor& input) { return is_narrow_type(input.scalar_type()); }) &&
         results_[0].scalar_type() == c10::get_default_dtype_as_scalartype();
}

torch::jit::Stack WideOp::wide_arguments(
    const std::function<at::Tensor(const at::Tensor&)>& value_of) const {
  torch::jit::Stack stack = op_.arguments();
  const bool by_default = has_default_dtype();
  const auto wide_value = [&](const at::Tensor& tensor, bool is_read) {
    if (by_default && at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)) {
      return tensor.to(at::kFloat);
    }
    if (is_read) return value_of(tensor);
    return is_narrow_type(tensor.scalar_type()) ? widened(tensor) : tensor;
  };
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& formal = op_.schema().arguments()[i];
    if (formal.name().ends_with("dtype")) {
      if (stack[i].isInt() ? is_narrow_type(stack[i].toScalarType()) : by_default)
        stack[i] = at::kFloat;
    } else if (is_eps_of_bf16(i)) {
      stack[i] = eps_of_fp32_for(stack[i]);
    } else if (formal.name() == "half_to_float") {
      stack[i] = false;
    } else {
      stack[i] = with_tensors(stack[i], [&](const at::Tensor& tensor) {
        const at::Tensor wide = wide_value(tensor, reads(i));
        return may_be_written(formal) ? wide.clone() : wide;
      });
    }
  }
  return stack;
}

std::vector<at::Tensor> WideOp::run(
    const std::function<at::Tensor(const at::Tensor&)>& version_of) {
  const auto value_of = [&](const at::Tensor& input) {
    if (!can_have_twin(input)) return is_narrow_type(input.scalar_type()) ? widened(input) : input;
    const at::Tensor version = version_of(input);
    return version.defined() ? version : real_input(input);
  };
  if (traits_.treatment == Treatment::cast) {
    const at::Tensor source = value_of(op_.arguments()[traits_.ignores_first ? 1 : 0].toTensor());
    return {(source.is_floating_point() || source.is_complex() ? source : source.to(at::kFloat))
                .expand(results_[0].sizes())};
  }
  const at::NoTF32Guard in_full_fp32;
  if (multiplies_by_large_weight() && !version_of(inputs_[1]).defined()) {
    return {product_by_slices(value_of(inputs_[0]), inputs_[1])};
  }
  torch::jit::Stack stack = wide_arguments(value_of);
  switch (traits_.treatment) {
    case Treatment::attention:
      return wide_attention(op_.schema(), stack);
    case Treatment::scaled_product:
      return scaled_product_of(stack);
    case Treatment::widening_product:
      return {plain_product_of(stack)};
    case Treatment::ranking:
      return {picks_from(stack[0].toTensor())};
    case Treatment::dropout: {
      const double kept = stack[2].toOptional<bool>().value_or(true) ? 1 - stack[1].toDouble() : 1;
      return {(stack[0].toTensor() * results_[1]).mul_(kept > 0 ? 1 / kept : 0)};
    }
    default:
      return call_on(std::move(stack));
  }
}

}  // namespace amp_regress
