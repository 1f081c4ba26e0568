#include "harness/diagnosis/findings/tape/tape_writer.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// An entry takes up to 4 KB. A longer step repeats itself, in micro-batches or in tokens, so after
// the first limit only sums and updates go on the tape, and after the second only updates.
constexpr std::size_t most_ops = 20'000;
constexpr std::size_t most_ops_with_sums = 50'000;
constexpr std::size_t most_ops_with_updates = 70'000;

bool accumulates(Role role) {
  return role == Role::add || role == Role::sub || role == Role::addcmul || role == Role::addcdiv;
}

std::size_t operands_needed_by(Role role) {
  if (role == Role::addcmul || role == Role::addcdiv || role == Role::lerp) return 3;
  if (is_elementwise(role)) return role == Role::copy ? 1 : 2;
  return role == Role::other || role == Role::fill || role == Role::random ? 0 : 1;
}

const c10::IValue* argument_named(const ObservedOp& op, std::string_view name) {
  const auto index = op.schema().argumentIndexWithName(name);
  return index && !op.arguments()[*index].isNone() ? &op.arguments()[*index] : nullptr;
}

bool is_switched_off(const ObservedOp& op, std::string_view flag) {
  const c10::IValue* const value = argument_named(op, flag);
  return value != nullptr && value->isBool() && !value->toBool();
}

// Sizes, axes and dtypes are integers too.
bool is_number(const c10::Argument& argument, const c10::IValue& value) {
  if (!value.isInt()) return value.isDouble();
  const c10::TypePtr& type = argument.type();
  const auto inner = type->containedTypes();
  return (inner.empty() ? type : inner[0])->kind() == c10::TypeKind::NumberType;
}

// Python's own number, which is on the host.
double number_in(const at::Tensor& wrapped) {
  if (wrapped.scalar_type() == at::kDouble) return *wrapped.const_data_ptr<double>();
  if (wrapped.scalar_type() != at::kLong) return wrapped.item<double>();
  return static_cast<double>(*wrapped.const_data_ptr<std::int64_t>());
}

bool is_trained(const at::Tensor& tensor) {
  return tensor.requires_grad() && !tensor.is_view() && tensor.is_leaf();
}

TapeOperand operand_for(const at::Tensor& tensor) {
  return {.format = storage_of(tensor.scalar_type()),
          .is_integer = !tensor.is_floating_point(),
          .requires_grad = tensor.requires_grad(),
          .count = tensor.numel(),
          .last_size = tensor.dim() == 0 ? 1 : tensor.size(-1)};
}

at::Tensor as_it_was(const at::Tensor& tensor, const ObservedOp& op) {
  for (const Operand& input : op.inputs()) {
    if (!input.is_written) break;  // What an op writes comes first among its arguments.
    if (input.tensor.is_same(tensor)) return input.earlier;
  }
  return tensor;
}

void add_tensors(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor()) tensors.push_back(value.toTensor());
  if (!value.isTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) tensors.push_back(item.toTensor());
}

}  // namespace

const TapeWriter::OpKind& TapeWriter::kind_of(const c10::FunctionSchema& schema) {
  const auto [entry, is_new] = kinds_.try_emplace(&schema);
  OpKind& kind = entry->second;
  if (!is_new) return kind;
  constexpr std::string_view foreach_prefix = "_foreach_";
  kind.name = base_name(schema);
  const bool is_foreach = kind.name.starts_with(foreach_prefix);
  if (is_foreach) kind.name.remove_prefix(foreach_prefix.size());
  if (schema.name().starts_with("aten::")) kind.role = role_of(kind.name);
  kind.has_lists = (is_foreach || kind.role >= Role::fused_adam) && !schema.arguments().empty();
  return kind;
}

bool TapeWriter::has_room_for(const ObservedOp& op, Role role) const {
  const std::size_t size = tape_.ops.size();
  if (size < most_ops) return true;
  if (sites_.phase() == Phase::update) return size < most_ops_with_updates;
  return size < most_ops_with_sums && accumulates(role) && !op.outputs().empty() &&
         op.outputs()[0].is_written && is_low_precision(op.outputs()[0].tensor.scalar_type());
}

void TapeWriter::write(const ObservedOp& op, const OpCall& call) {
  if (const at::Tensor parameter = sites_.parameter_getting_gradient(); can_be_sampled(parameter)) {
    const int value = value_in(parameter);
    tape_.values[tape_.values[value].first].got_gradient = true;
  }
  const OpKind& kind = kind_of(op.schema());
  if (op.is_view()) return;
  if (!has_room_for(op, kind.role)) {
    has_left_out_ops_ = has_left_out_ops_ || has_16_bits_;
    return;
  }
  std::optional<Site> site;
  if (!kind.has_lists || !op.arguments()[0].isList()) return write_entry(op, call, {}, site);
  for (std::size_t place = 0; place < op.arguments()[0].toListRef().size(); ++place) {
    write_entry(op, call, place, site);
  }
}

// NOLINTNEXTLINE(readability-function-cognitive-complexity): it follows the schema's cases.
void TapeWriter::write_entry(const ObservedOp& op, const OpCall& call,
                             std::optional<std::size_t> place, std::optional<Site>& site) {
  const OpKind& kind = kind_of(op.schema());
  const Phase phase = sites_.phase();
  TapeOp entry{.site = {.phase = phase},
               .name = kind.name,
               .role = kind.role,
               .in_grad_mode = at::GradMode::is_enabled(),
               .in_module = sites_.is_in_module()};
  const auto item_of = [&](const c10::IValue& value) -> const c10::IValue& {
    static const c10::IValue none;
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it lies on the op's stack.
    if (!place || !value.isList()) return value;
    return *place < value.toListRef().size() ? value.toListRef()[*place] : none;
  };

  Tensors tensors;
  const auto& arguments = op.schema().arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = arguments[i];
    const c10::IValue& value = item_of(op.arguments()[i]);
    if (is_written(argument) && (i == 0 || argument.is_out())) add_tensors(value, tensors.results);
    const bool is_only_shape = i == 0 && value.isTensor() &&
                               (kind.role == Role::fill || kind.role == Role::random ||
                                (kind.role == Role::copy && is_written(argument)));
    if (argument.is_out() || is_only_shape) continue;
    if (place && argument.name() == "scalars" && value.isTensor()) {  // Always on the CPU.
      add_input(op, argument, value.toTensor()[static_cast<std::int64_t>(*place)].item<double>(),
                entry, tensors);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      for (const c10::IValue& item : value.toListRef()) {
        add_input(op, argument, item, entry, tensors);
      }
    } else {
      add_input(op, argument, value, entry, tensors);
    }
  }
  if (tensors.results.empty()) {
    for (const c10::IValue& result : call.results()) add_tensors(item_of(result), tensors.results);
  }

  const bool has_result = !tensors.results.empty() && can_be_sampled(tensors.results[0]);
  if (has_result) entry.result = operand_for(tensors.results[0]);
  const bool is_unusual =
      entry.inputs.size() < operands_needed_by(kind.role) ||
      (is_elementwise(kind.role) && !has_result) ||
      (kind.role == Role::div && argument_named(op, "rounding_mode") != nullptr) ||
      (kind.role == Role::batch_norm && is_switched_off(op, "training"));
  if (is_unusual) entry.role = Role::other;
  if (kind.role == Role::inner_sum && is_switched_off(op, "accumulate")) entry.role = Role::move;

  const auto is_narrow = [](const TapeOperand& operand) { return is_16_bit(operand.format); };
  has_16_bits_ =
      has_16_bits_ || entry.gives_16_bits() || std::ranges::any_of(entry.inputs, is_narrow);
  take_samples(op, entry, tensors);
  if (phase == Phase::forward && entry.role != Role::product) sample_stored(entry, tensors);
  const bool can_be_named =
      !entry.result.sample.empty() || entry.role == Role::unscale ||
      (phase == Phase::forward  ? has_16_bits_
       : phase == Phase::update ? entry.role == Role::mul || entry.role == Role::div
                                : entry.role == Role::fill && entry.gives_16_bits());
  if (can_be_named) {
    if (!site) site = sites_.site_without_owner(op);
    entry.site = *site;
  }
  for (const at::Tensor& result : tensors.results) {
    if (!can_be_sampled(result)) continue;
    const int value = new_value_in(result);
    if (&result == tensors.results.data()) entry.result.value = value;
  }
  note_cast(entry, tensors);
  tape_.ops.push_back(std::move(entry));
}

void TapeWriter::add_input(const ObservedOp& op, const c10::Argument& argument,
                           const c10::IValue& value, TapeOp& entry, Tensors& tensors) {
  TapeOperand operand{.number = std::nan("")};
  at::Tensor before;
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    if (can_be_sampled(tensor) && tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      operand.number = number_in(tensor);
    } else if (can_be_sampled(tensor)) {
      operand = operand_for(tensor);
      operand.value = value_in(tensor);
      // A fused optimiser's moments are wanted as it leaves them.
      const bool is_moment = entry.role >= Role::fused_adam && !entry.inputs.empty();
      before = is_moment ? tensor : as_it_was(tensor, op);
    }
  } else if (is_number(argument, value)) {
    operand.number = value.toScalar().toDouble();
  } else {
    return;
  }
  operand.name = argument.name();
  entry.inputs.push_back(operand);
  tensors.inputs.push_back(std::move(before));
}

void TapeWriter::sample(TapeOperand& operand, const at::Tensor& tensor) {
  if (!can_be_sampled(tensor)) return;
  const Sample taken = readings_.sample_of(tensor, tensor.sizes());
  operand.sample = taken.values;
  operand.row_length = taken.row_length;
}

void TapeWriter::sample_elementwise(TapeOp& entry, const Tensors& tensors) {
  const at::IntArrayRef sizes = tensors.results[0].sizes();
  sample(entry.result, tensors.results[0]);
  for (std::size_t i = 0; i < entry.inputs.size(); ++i) {
    const at::Tensor& input = tensors.inputs[i];
    if (!input.defined() || !at::is_expandable_to(input.sizes(), sizes)) continue;
    entry.inputs[i].sample = readings_.sample_of(input, sizes).values;
  }
}

void TapeWriter::sample_stored(const TapeOp& entry, const Tensors& tensors) {
  for (std::size_t i = 0; i < entry.inputs.size(); ++i) {
    TapeOperand input = entry.inputs[i];
    if (!is_16_bit(input.format) || input.requires_grad) continue;
    TapeValue& value = tape_.values[input.value];
    if (value.maker != nowhere || value.is_trained || !value.stored_sample.empty()) continue;
    sample(input, tensors.inputs[i]);
    value.stored_sample = input.sample;
    value.row_length = input.row_length;
  }
}

void TapeWriter::sample_again_in_fp32(const ObservedOp& op, TapeOp& entry, const Tensors& tensors) {
  const at::Tensor& result = tensors.results[0];
  const std::vector<at::Tensor> wide = op.outputs_in(at::kFloat);
  if (wide.empty() || wide[0].sizes() != result.sizes()) return;
  sample(entry.result, result);
  entry.wide_sample = readings_.sample_of(wide[0], result.sizes()).values;
  // The few rows that get most of the terms would slip through a sample.
  if (entry.role == Role::inner_sum) {
    const at::Tensor& earlier = tensors.inputs[0];
    if (earlier.defined() && earlier.sizes() == result.sizes()) sample(entry.inputs[0], earlier);
    entry.wide_distance = readings_.all_of((wide[0] - result).norm() / wide[0].norm());
  }
}

// NOLINTNEXTLINE(readability-function-cognitive-complexity): one branch for each role.
void TapeWriter::take_samples(const ObservedOp& op, TapeOp& entry, const Tensors& tensors) {
  const Role role = entry.role;
  const Phase phase = entry.site.phase;
  const auto sample_inputs = [&](auto is_wanted) {
    for (std::size_t i = 0; i < entry.inputs.size(); ++i) {
      if (is_wanted(entry.inputs[i])) sample(entry.inputs[i], tensors.inputs[i]);
    }
  };
  const auto is_narrow = [](const TapeOperand& operand) { return is_16_bit(operand.format); };
  const auto is_factor = [](const TapeOperand& operand) {
    return operand.count == 1 && operand.name != "self" && operand.name != "found_inf";
  };

  if (is_elementwise(role)) {
    const bool is_in_place = !op.outputs().empty() && op.outputs()[0].is_written;
    const bool is_wanted =
        phase == Phase::forward ? has_16_bits_
        : phase == Phase::update
            ? entry.gives_16_bits() || std::ranges::any_of(entry.inputs, is_narrow)
            : entry.gives_16_bits() && (accumulates(role) || is_in_place);
    if (is_wanted) return sample_elementwise(entry, tensors);
    if (phase == Phase::update && (role == Role::mul || role == Role::div))
      sample_inputs(is_factor);
  } else if (role == Role::unscale) {
    sample_inputs(is_factor);
  } else if (role == Role::lookup && phase == Phase::forward) {
    const TapeOperand& table = entry.inputs[0];
    const bool is_flat = table.count == table.last_size || table.last_size == 1;
    if (is_flat && !table.requires_grad && !table.is_integer)
      sample(entry.inputs[0], tensors.inputs[0]);
  } else if ((role == Role::sequence || role == Role::inner_sum) && entry.gives_16_bits()) {
    sample_again_in_fp32(op, entry, tensors);
  } else if ((role == Role::fused_adam || role == Role::fused_sgd) && entry.gives_16_bits()) {
    sample(entry.result, tensors.results[0]);
    sample_inputs([](const TapeOperand&) { return true; });
  } else if (role == Role::batch_norm && tensors.results.size() >= 3) {
    const TapeOperand* const mean = entry.input("running_mean");
    if (mean == nullptr || !is_narrow(*mean)) return;
    sample_inputs([](const TapeOperand& input) { return input.name.starts_with("running_"); });
    for (const std::size_t i : {1, 2}) {
      if (!can_be_sampled(tensors.results[i])) continue;
      TapeOperand statistic{.name = i == 1 ? "save_mean" : "save_invstd",
                            .value = value_in(tensors.results[i])};
      sample(statistic, tensors.results[i]);
      entry.inputs.push_back(statistic);
    }
  }
}

int TapeWriter::value_in(const at::Tensor& tensor) {
  const void* const key = storage_key(tensor);
  auto found = memories_.find(key);
  if (found == memories_.end()) {
    const int place = static_cast<int>(tape_.values.size());
    found = memories_.emplace(key, Memory{tensor.storage().getWeakStorageImpl(), place}).first;
    TapeValue& value = tape_.values.emplace_back(TapeValue{.first = place});
    if (!names_) names_ = sites_.named_memory();
    if (const auto named = names_->find(key); named != names_->end()) {
      value.owner = sites_.site_of(named->second.module, Phase::update);
      value.is_trained = named->second.is_trained;
    }
    value.is_trained = value.is_trained || is_trained(tensor);
  }
  if (const auto cast = casts_.find(key); cast != casts_.end()) {
    const at::Tensor parameter(cast->second.parameter.lock());
    if (parameter.defined() && parameter._version() != cast->second.version) {
      tape_.values[found->second.value].is_stale_cast = true;
    }
  }
  return found->second.value;
}

int TapeWriter::new_value_in(const at::Tensor& tensor) {
  const void* const key = storage_key(tensor);
  const int place = static_cast<int>(tape_.values.size());
  TapeValue value{.maker = static_cast<int>(tape_.ops.size()), .first = place};
  casts_.erase(key);
  const auto [entry, is_new] =
      memories_.try_emplace(key, Memory{tensor.storage().getWeakStorageImpl(), place});
  if (!is_new) {
    TapeValue& earlier = tape_.values[std::exchange(entry->second.value, place)];
    earlier.is_overwritten = true;
    value.first = earlier.first;
    value.owner = earlier.owner;
    value.is_trained = earlier.is_trained;
  }
  tape_.values.push_back(std::move(value));
  return place;
}

void TapeWriter::note_cast(const TapeOp& entry, const Tensors& tensors) {
  if (entry.name != "_to_copy" || !entry.gives_16_bits() || !entry.in_grad_mode) return;
  const at::Tensor& parameter = tensors.inputs[0];
  if (!parameter.defined() || !is_trained(parameter) || parameter.is_inference()) return;
  const at::Tensor& cast = tensors.results[0];
  casts_.emplace(storage_key(cast),
                 CastOfParameter{cast.storage().getWeakStorageImpl(),
                                 decltype(CastOfParameter::parameter)(parameter.getIntrusivePtr()),
                                 parameter._version()});
}

const Tape& TapeWriter::tape() {
  for (const auto& [key, memory] : memories_) {
    TapeValue& latest = tape_.values[memory.value];
    latest.outlives_tape = tape_.values[latest.first].outlives_tape = !memory.memory.expired();
  }
  tape_.link();
  return tape_;
}

void TapeWriter::clear() {
  tape_ = {};
  has_16_bits_ = false;
  memories_.clear();
  names_.reset();
  std::erase_if(casts_, [](const auto& entry) { return entry.second.memory.expired(); });
}

}  // namespace amp_regress
