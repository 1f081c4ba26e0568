#include "harness/diagnosis/findings/tape/tape.h"

#include <algorithm>
#include <ranges>

namespace amp_regress {
namespace {

// The third operand of add, sub and rsub, and the fourth of addcmul and addcdiv.
double factor_at(const TapeOp& op, std::size_t index, std::size_t place) {
  return index < op.inputs.size() ? op.inputs[index].at(place) : 1;
}

bool leaves_shadow(const TapeOp& op, const Tape& tape) {
  if (op.site.phase == Phase::backward) return false;
  if (op.result.is_number() || op.result.is_integer) return true;
  if (op.role == Role::product || std::ranges::any_of(op.inputs, &TapeOperand::requires_grad)) {
    return false;
  }
  const std::vector<int>& readers = tape.values[op.result.value].readers;
  return readers.empty() ||
         std::ranges::any_of(readers, [&](int reader) { return tape.ops[reader].leaves_shadow; });
}

}  // namespace

const TapeOperand* TapeOp::input(std::string_view argument) const {
  const auto found = std::ranges::find(inputs, argument, &TapeOperand::name);
  return found == inputs.end() ? nullptr : &*found;
}

double TapeOp::number(std::string_view argument, double otherwise) const {
  const TapeOperand* const operand = input(argument);
  return operand == nullptr ? otherwise : operand->at(0);
}

bool TapeOp::subtracts() const {
  return is_addition(role) && (role == Role::add) == (factor_at(*this, 2, 0) < 0);
}

bool TapeOp::is_singular_in(int value) const {
  if (role == Role::div) return inputs[1].value == value;
  if (inputs.empty() || inputs[0].value != value) return false;
  if (name == "pow") return number("exponent", 1) < 1;
  return name == "sqrt" || name == "rsqrt" || name == "reciprocal" || name == "log" ||
         name == "log2" || name == "log10";
}

double TapeOp::exact_at(std::size_t place) const {
  if (place < wide_sample.size()) return wide_sample[place];
  if (!is_elementwise(role)) return std::nan("");
  const auto x = [&](std::size_t index) {
    return index < inputs.size() ? inputs[index].at(place) : std::nan("");
  };
  switch (role) {
    case Role::copy:
      return x(0);
    case Role::add:
      return x(0) + factor_at(*this, 2, place) * x(1);
    case Role::sub:
      return x(0) - factor_at(*this, 2, place) * x(1);
    case Role::rsub:
      return x(1) - factor_at(*this, 2, place) * x(0);
    case Role::mul:
      return x(0) * x(1);
    case Role::div:
      return x(0) / x(1);
    case Role::addcmul:
      return x(0) + factor_at(*this, 3, place) * x(1) * x(2);
    case Role::addcdiv:
      return x(0) + factor_at(*this, 3, place) * x(1) / x(2);
    case Role::lerp:
      return x(0) + x(2) * (x(1) - x(0));
    default:
      return std::nan("");
  }
}

bool TapeOp::rounds() const {
  if (!gives_16_bits() || rounds_nothing(role) || role == Role::to_whole) return false;
  if (role == Role::copy && inputs[0].format == result.format) return false;
  if (result.sample.empty()) return true;
  // One timestep may fit by chance, among neighbours that do not.
  const bool is_lone_cast = role == Role::copy && result.count < 8;
  const double largest_exact_count = std::ldexp(2, limits_of(result.format).fraction_bits);
  for (std::size_t i = 0; i < result.sample.size(); ++i) {
    if (is_masked(result.sample[i])) continue;
    if (exact_at(i) != result.sample[i]) return true;
    if (is_lone_cast && result.sample[i] > largest_exact_count) return true;
  }
  return false;
}

const TapeOp* Tape::maker_of(const TapeOperand& operand) const {
  if (operand.is_number() || values[operand.value].maker == nowhere) return nullptr;
  return &ops[values[operand.value].maker];
}

int Tape::original_of(int value) const {
  while (value != nowhere && values[value].maker != nowhere) {
    const TapeOp& op = ops[values[value].maker];
    if (op.role != Role::copy || (op.gives_16_bits() && op.inputs[0].format != op.result.format)) {
      break;
    }
    value = op.inputs[0].value;
  }
  return value;
}

void Tape::link() {
  for (TapeValue& value : values) value.readers.clear();
  for (int place = 0; place < std::ssize(ops); ++place) {
    for (const TapeOperand& input : ops[place].inputs) {
      if (!input.is_number()) values[input.value].readers.push_back(place);
    }
  }
  const auto is_backward = [](const TapeOp& op) { return op.site.phase == Phase::backward; };
  const bool trains = std::ranges::any_of(ops, is_backward);
  for (TapeOp& op : ops | std::views::reverse) {
    op.leaves_shadow = leaves_shadow(op, *this);
    op.matters = !trains || is_backward(op);
    if (op.matters || op.result.is_number()) continue;
    const auto matters = [&](int reader) { return ops[reader].matters; };
    const bool is_differentiated = op.in_grad_mode && !op.result.is_integer &&
                                   std::ranges::any_of(op.inputs, &TapeOperand::requires_grad);
    op.matters = is_differentiated || std::ranges::any_of(values[op.result.value].readers, matters);
    // A ranking gives indices beside its values.
    const auto second = static_cast<std::size_t>(op.result.value) + 1;
    if (!op.matters && second < values.size() &&
        values[second].maker == values[op.result.value].maker) {
      op.matters = std::ranges::any_of(values[second].readers, matters);
    }
  }
}

SingularUse singular_use_of(const TapeOp& op, const Tape& tape) {
  if (op.result.is_number()) return {};
  for (const int place : tape.values[op.result.value].readers) {
    const TapeOp& reader = tape.ops[place];
    if (reader.site.phase != Phase::forward) continue;
    if (reader.is_singular_in(op.result.value)) return {&reader, &op.result};
    const bool hands_on = reader.role == Role::copy || reader.role == Role::clamp ||
                          (reader.role == Role::add && reader.inputs[1].is_number() &&
                           std::abs(reader.inputs[1].number) < 0.5);
    if (!hands_on || reader.result.count != op.result.count) continue;
    if (const SingularUse use = singular_use_of(reader, tape); use.op != nullptr) return use;
  }
  return {};
}

double root_mean_square(std::span<const float> values) {
  double squares = 0;
  double count = 0;
  for (const double value : values) {
    if (is_masked(value)) continue;
    squares += value * value;
    ++count;
  }
  return count == 0 ? 0 : std::sqrt(squares / count);
}

}  // namespace amp_regress
