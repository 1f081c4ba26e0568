// The emulated GPU's random generator, and which draws use it.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>

#include "harness/arithmetic/philox.h"
#include "harness/emulation/placement.h"

namespace amp_regress {

/// Like torch.Generator("cuda"): a seed and an offset, saved as the same 16 bytes. Only emulated
/// ops can draw from it.
at::Generator make_gpu_generator(c10::DeviceIndex device = 0);

bool is_gpu_generator(const at::Generator& generator);

/// Moves the generator past the words that each thread of a kernel may use, and returns where it
/// stood.
PhiloxState reserve_words(at::Generator generator, std::uint64_t words);

/// Ops that are given no generator draw from the CPU's, unless they run on the GPU.
struct GpuDraws {
  std::optional<at::Generator> generator;  ///< The GPU's default one.
  /// How many threads the card runs at once, if not as many as the profile's.
  std::int64_t resident_threads = 0;

  /// This thread's.
  static GpuDraws& current();

  [[nodiscard]] std::optional<at::Generator> default_generator() const {
    return draws_on_gpu(Placement::current().call) ? generator : std::nullopt;
  }
};

/// How many threads PyTorch launches to draw this many numbers on the emulated GPU.
std::int64_t threads_for_draws(std::int64_t count);

}  // namespace amp_regress
