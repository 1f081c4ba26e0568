#pragma once

#include <cstdint>
#include <string_view>

namespace amp_regress {

enum class Cause : std::uint8_t {
  none,
  nonfinite_input,
  nonfinite_state,
  fails_in_fp32_too,
  result_too_large,
  running_sum_overflow,
  rounded_to_singularity,
  mask_overflow,
  gradients_too_large,
  scale_too_high,
  scale_too_low,
  scaled_twice,
  overflow_hidden,
  lost_precision,
  updates_rounded_away,
  changed_while_scaled,
  unscaled_twice,
  fp16_parameters,
  advanced_on_skipped_step,
  poisoned_buffers,
  scaler_state_lost,
  scaler_backing_off,
  scaler_misused,
  gradients_not_cleared,
  autocast_cache,
  precisions_disagree,
  sum_rounded_away,
  constant_rounded_away,
  compiled_code,
  fp8_stale_scale,
  fp8_nonfinite_scale,
  fp8_outliers,
  fp8_fast_accumulation,
  exception,
  unknown,
};

std::string_view name_of(Cause cause);

inline bool lies_in_fp8(Cause cause) {
  return cause >= Cause::fp8_stale_scale && cause <= Cause::fp8_fast_accumulation;
}

}  // namespace amp_regress
