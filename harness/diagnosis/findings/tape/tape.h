// One step's ops, which of them fed which, and a sample of the values that findings depend on.
// It holds no tensor, so the rules that read it are the same for every device.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "harness/diagnosis/findings/tape/op_role.h"
#include "harness/diagnosis/observed/fault.h"
#include "harness/diagnosis/observed/masks.h"

namespace amp_regress {

inline constexpr int nowhere = -1;

inline bool is_16_bit(Format format) { return format == Format::fp16 || format == Format::bf16; }

/// What a piece of memory holds between two writes.
struct TapeValue {
  int maker = nowhere;  ///< A place in `Tape::ops`; nowhere if it is older than the tape.
  int first = nowhere;  ///< The first value of the same memory.
  std::vector<int> readers;
  std::optional<Site> owner;  ///< Has the module whose parameter, buffer or state it is.
  bool is_trained = false;
  bool got_gradient = false;
  bool is_overwritten = false;
  bool outlives_tape = false;  ///< Its memory does.
  /// For a cast of a trained parameter, which has changed since.
  bool is_stale_cast = false;
  /// For 16 bits that are older than the tape and not trained, such as a buffer's or a batch's.
  std::span<const float> stored_sample;
  std::size_t row_length = 1;
};

/// An argument or a result: a tensor, or a plain number.
struct TapeOperand {
  std::string_view name;
  int value = nowhere;  ///< A place in `Tape::values`; nowhere for a number.
  double number = 0;
  Format format = Format::fp32;  ///< Also for fp64, and for integers.
  bool is_integer = false;
  bool requires_grad = false;
  std::int64_t count = 1;
  std::int64_t last_size = 1;  ///< Of its last axis.
  /// Empty where none was taken. Those of an elementwise op are at its result's places.
  std::span<const float> sample;
  std::size_t row_length = 1;

  [[nodiscard]] bool is_number() const { return value == nowhere; }
  [[nodiscard]] double at(std::size_t place) const {
    if (is_number()) return number;
    return place < sample.size() ? sample[place] : std::nan("");
  }
};

/// One op. A foreach op or a fused optimiser is on the tape once for each tensor of its lists.
struct TapeOp {
  Site site;  ///< Only its phase, for an op that no finding can name.
  std::string_view name;
  Role role = Role::other;
  std::vector<TapeOperand> inputs;  ///< In the order of its schema.
  TapeOperand result;               ///< A number where it gives no tensor.
  /// For a sequence or an inner sum in 16 bits, a sample of its result in fp32.
  std::span<const float> wide_sample;
  /// For an inner sum, the distance of its whole result from that, over the latter's norm.
  std::span<const float> wide_distance;
  bool in_grad_mode = false;
  bool in_module = false;
  /// Whether training depends on it. A statistic for the log does not; in inference, all ops do.
  bool matters = false;
  /// Ahead of any network, its result decides a comparison, becomes an integer or a Python number,
  /// or is left for later. The shadow does not follow an error through those.
  bool leaves_shadow = false;

  [[nodiscard]] const TapeOperand* input(std::string_view argument) const;
  [[nodiscard]] double number(std::string_view argument, double otherwise) const;
  [[nodiscard]] bool gives_16_bits() const { return is_16_bit(result.format); }
  /// Whether it takes one operand from the other, by `sub` or by `add` with a negative `alpha`.
  [[nodiscard]] bool subtracts() const;
  /// Whether it is steepest where `value` is 0, as a root, a logarithm and a division are.
  [[nodiscard]] bool is_singular_in(int value) const;
  /// What an elementwise op, a sequence or an inner sum would give at this place of its sample
  /// without rounding; NaN for any other op.
  [[nodiscard]] double exact_at(std::size_t place) const;
  /// Whether it may have rounded its result to 16 bits.
  [[nodiscard]] bool rounds() const;
};

struct Tape {
  std::vector<TapeOp> ops;
  std::vector<TapeValue> values;

  /// Null for a number, and for a value that is older than the tape.
  [[nodiscard]] const TapeOp* maker_of(const TapeOperand& operand) const;
  /// The value that `value` is a copy of, back through all copies that lose no digit.
  [[nodiscard]] int original_of(int value) const;
  /// Fills in `TapeValue::readers`, `TapeOp::matters` and `TapeOp::leaves_shadow`.
  void link();
};

struct SingularUse {
  const TapeOp* op = nullptr;
  const TapeOperand* input = nullptr;  ///< As the latest op ahead of it gives it.
};

/// The root, logarithm or division that an elementwise result reaches through casts, an eps or a
/// clamp alone.
SingularUse singular_use_of(const TapeOp& op, const Tape& tape);

/// Without masked values; 0 if none is left.
double root_mean_square(std::span<const float> values);

}  // namespace amp_regress
