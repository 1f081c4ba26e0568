#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "harness/arithmetic/format.h"

namespace amp_regress {

/// How one dot product is computed. Equal values give equal bits.
struct Arithmetic {
  Format input = Format::fp32;
  Format accumulator = Format::fp32;
  int block_size = 0;     ///< Products per Tensor Core block; 0 for a chain of fused multiply-adds.
  int fraction_bits = 0;  ///< F: bits kept below a block's largest exponent.
  int lowest_exponent = 0;  ///< The lowest value of that exponent, E.

  bool operator==(const Arithmetic&) const = default;
};

/// For example "fp16 inputs, fp32 sums, blocks of 8 with 24 fraction bits".
std::string describe(const Arithmetic& arithmetic);

struct Capability {
  int major = 0;
  int minor = 0;

  auto operator<=>(const Capability&) const = default;
};

struct TensorCores {
  bool takes_bf16_and_tf32 = false;  ///< All Tensor Cores take fp16.
  int block_size = 0;                ///< For fp16 and bf16; a tf32 block holds half as many.
  int fraction_bits = 0;
  int lowest_exponent_fp32 = 0;  ///< With fp32 sums.
  int lowest_exponent_fp16 = 0;  ///< With fp16 sums.
};

/// A GPU that can be emulated.
struct Profile {
  std::string_view name;         ///< As given to --emulate.
  std::string_view device_name;  ///< As the driver reports it.
  Capability capability;
  std::optional<TensorCores> tensor_cores;
  Format fp16_convolution_accumulator = Format::fp32;
};

/// Every profile. Profiles with the same arithmetic share the goldens of the first of them, so a
/// new one goes at the end.
std::span<const Profile> profiles();

/// Null for an unknown name.
const Profile* find_profile(std::string_view name);

enum class Operation : std::uint8_t { matrix_product, convolution, depthwise_convolution };

/// What the GPU does when PyTorch asks for `operation`. Where it has no TF32 for the operation,
/// tf32 inputs are plain fp32.
Arithmetic arithmetic_for(const Profile& profile, Operation operation, Format input);

/// What the GPU's own instruction does for these formats: Tensor Core blocks where it has them,
/// else the chain. Empty for a pair that the GPU cannot compute.
std::optional<Arithmetic> instruction_arithmetic(const Profile& profile, Format input,
                                                 Format accumulator);

}  // namespace amp_regress
