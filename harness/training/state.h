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

/// Copies that share no memory with the originals.
State snapshot_of(const State& state);

/// Copies each tensor of `from` into the one of the same name in `into`, which must have it.
void copy_state(const State& into, const State& from);

/// Of every name and bit. All NaNs count alike, and both zeros.
std::uint64_t digest_of(const State& state);

}  // namespace amp_regress
