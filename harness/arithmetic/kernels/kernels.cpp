// Highway compiles this file once for each target. The `-inl.h` files beside it are its parts: they
// have no include guards, and nothing else includes them.

#include "harness/arithmetic/kernels/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "harness/arithmetic/bf16_instructions.h"
#include "harness/arithmetic/float_mode.h"
#include "harness/arithmetic/kernels/estimates.h"
#include "harness/arithmetic/kernels/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "harness/arithmetic/kernels/kernels.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2

// Each part uses those above it.
// clang-format off
#include "harness/arithmetic/kernels/vectors-inl.h"
#include "harness/arithmetic/kernels/packing-inl.h"
#include "harness/arithmetic/kernels/fp32_chain-inl.h"
#include "harness/arithmetic/kernels/fp16_chain-inl.h"
#include "harness/arithmetic/kernels/wide_blocks-inl.h"
#include "harness/arithmetic/kernels/exponents-inl.h"
#include "harness/arithmetic/kernels/lean_blocks-inl.h"
#include "harness/arithmetic/kernels/tensor_core-inl.h"
#include "harness/arithmetic/kernels/bands-inl.h"
#include "harness/arithmetic/kernels/estimates-inl.h"
#include "harness/arithmetic/kernels/summary-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

void multiply(const Arithmetic& arithmetic, const Tile& tile) {
  if (arithmetic.block_size > 0) {
    tensor_core_blocks(arithmetic, tile);
  } else if (arithmetic.accumulator == Format::fp16) {
    fp16_chain(tile);
  } else {
    fp32_chain(tile);
  }
}

template <Terms kind>
constexpr Kernels kernel_table{.lanes = lane_count,
                               .convert = convert,
                               .transpose = transpose,
                               .round_rows = round_rows,
                               .measure_strip = measure_strip,
                               .measure_panel = measure_panel,
                               .multiply = multiply,
                               .depthwise = depthwise,
                               .summarize = summarize,
                               .estimates = &estimate_kernels<kind>};

const Kernels* target_kernels() {
#if HWY_TARGET <= HWY_AVX3
  if (uses_bf16_instructions()) return &kernel_table<Terms::as_pairs>;
#endif
  return &kernel_table<Terms::as_floats>;
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#else  // Below AVX2, Highway's MulAdd rounds twice.

namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

const Kernels* target_kernels() { return &scalar_kernels(); }

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE

#endif

#if HWY_ONCE
namespace amp_regress::internal {

HWY_EXPORT(target_kernels);

const Kernels& kernels() { return *HWY_DYNAMIC_DISPATCH(target_kernels)(); }

}  // namespace amp_regress::internal
#endif
