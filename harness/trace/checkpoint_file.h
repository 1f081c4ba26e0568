// A checkpoint as it is stored: a safetensors file whose metadata holds the trace so far, and a
// checksum of each tensor.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "harness/io/safetensors.h"
#include "harness/trace/trace.h"

namespace amp_regress {

inline constexpr std::uint64_t checkpoint_size_limit = std::uint64_t{64} << 30U;

struct Checkpoint {
  std::string file;  ///< For messages.
  Trace trace;
  std::map<std::string, StoredTensor> tensors;
};

std::string checkpoint_bytes(const Trace& trace, std::map<std::string, StoredTensor> tensors);

/// The result points into `bytes`. Throws an InputError that names `file` for a truncated,
/// altered, foreign or newer checkpoint.
Checkpoint parse_checkpoint(std::string_view bytes, const std::string& file);

}  // namespace amp_regress
