#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

namespace amp_regress {

/// Named tensors that share memory with what they describe, so copying into them restores it.
using State = std::map<std::string, at::Tensor>;

/// Adds `part`, with "prefix." ahead of each name.
void add_state(State& state, const std::string& prefix, const State& part);

/// Of every name and bit. All NaNs count alike, and both zeros.
std::uint64_t digest_of(const State& state);

}  // namespace amp_regress
