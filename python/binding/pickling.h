// Lets pickle carry the core's values between the processes of one command. The bytes are private:
// only the build that wrote them can read them.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "harness/diagnosis/explain.h"
#include "python/binding/python_frames.h"

namespace amp_regress::pickling {

// A structured binding has to name every member, so a new one stops the build until it is here.
#define AMP_REGRESS_MEMBERS(Type, ...)        \
  void members(Type& value, auto& transfer) { \
    auto& [__VA_ARGS__] = value;              \
    transfer.all(__VA_ARGS__);                \
  }

AMP_REGRESS_MEMBERS(CallSite, source, caller)
AMP_REGRESS_MEMBERS(RaisedError, type, text, code)
AMP_REGRESS_MEMBERS(Site, step, phase, path, op, node, code, model, rank)
AMP_REGRESS_MEMBERS(ValueRange, count, lowest, highest, nans, positive, negative, is_rough)
AMP_REGRESS_MEMBERS(TensorFacts, name, dtype, shape, range)
AMP_REGRESS_MEMBERS(Fault, site, kind, inputs, result, limit, reference, loss_scale, swallowed_by,
                    showed_at, share)
AMP_REGRESS_MEMBERS(Effect, on, error, without, is_estimate, subject, cure)
AMP_REGRESS_MEMBERS(Finding, kind, cause, site, size, text, modules, made_at, fault, effect, reach)
AMP_REGRESS_MEMBERS(ModuleError, path, gradient_error)
AMP_REGRESS_MEMBERS(ModuleOutput, path, error)
AMP_REGRESS_MEMBERS(Measured, gradient_error, output_error, format, is_ordinary, modules, outputs,
                    gaps, worst_rounding)
AMP_REGRESS_MEMBERS(Margin, site, dtype, largest, bits)
AMP_REGRESS_MEMBERS(Period, first_step, steps, forward_bits, backward_bits)
AMP_REGRESS_MEMBERS(ModuleMargin, path, is_backward, is_fp16, bits)
AMP_REGRESS_MEMBERS(Headroom, closest, underflow_share, periods, by_module)
AMP_REGRESS_MEMBERS(ModuleWork, path, multiply_adds, in_low_precision, in_fp8)
AMP_REGRESS_MEMBERS(LossComparison, own, reference, allowed_gap, sound_runs, has_diverged)
AMP_REGRESS_MEMBERS(StepRecord, loss, grad_norm, grad_max, module_norms, loss_scale, skipped,
                    changed_weights, digest, measure)
AMP_REGRESS_MEMBERS(Trace, id, settings, environment, numerics_revision, modules, steps, error,
                    unemulated_ops, state_digest, measure)
AMP_REGRESS_MEMBERS(Trial, trace, broke_down, fault, modules, findings, measured)
AMP_REGRESS_MEMBERS(Evidence, trace, outcome, headroom, measured, modules, findings,
                    allowed_findings, losses, nonfinite_state, nonfinite, allowed, unfit_number,
                    skipped_overflow, flush, early_change, parameter_sizes, schedule_lead,
                    poisoned_buffer, fp16_parameter)

#undef AMP_REGRESS_MEMBERS

template <typename T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <typename T>
concept Optional = requires(T value) { value.has_value(); };

template <typename T>
concept Container = requires(T value) { value.begin(); };

struct Writer {
  void all(const auto&... values) { (one(values), ...); }

  template <typename T>
  void one(const T& value) {
    if constexpr (Number<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, SourceLine>) {
      all(value.file, value.line);
    } else if constexpr (Optional<T>) {
      one(value.has_value());
      if (value) one(*value);
    } else if constexpr (Container<T>) {
      one(value.size());
      for (const auto& item : value) one(item);
    } else if constexpr (requires { value.second; }) {
      all(value.first, value.second);
    } else {
      members(const_cast<T&>(value), *this);
    }
  }

  std::string bytes;
};

struct Reader {
  void all(auto&... values) { (one(values), ...); }

  template <typename T>
  T next() {
    T value{};
    one(value);
    return value;
  }

  template <typename T>
  void one(T& value) {
    if constexpr (Number<T>) {
      if (bytes.size() < sizeof value) throw std::invalid_argument("the pickle is cut short");
      bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
      bytes.remove_prefix(sizeof value);
    } else if constexpr (std::is_same_v<T, SourceLine>) {
      const auto file = next<std::string>();
      value = lasting_line(file, next<int>());
    } else if constexpr (Optional<T>) {
      if (next<bool>()) one(value.emplace());
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto left = next<std::size_t>(); left > 0; --left) {
        one(value[next<typename T::key_type>()]);
      }
    } else if constexpr (Container<T>) {
      value.clear();
      for (auto left = next<std::size_t>(); left > 0; --left) {
        value.insert(value.end(), next<typename T::value_type>());
      }
    } else {
      members(value, *this);
    }
  }

  std::string_view bytes;
};

/// For `py::class_<T>::def`.
template <typename T>
auto pickled() {
  return pybind11::pickle(
      [](const T& value) {
        Writer writer;
        writer.one(value);
        return pybind11::bytes(writer.bytes);
      },
      [](const pybind11::bytes& bytes) { return Reader{std::string_view(bytes)}.next<T>(); });
}

}  // namespace amp_regress::pickling
