#pragma once

#include <cstdint>
#include <string_view>

namespace amp_regress {

/// What an op does to the rounding error of its inputs, as far as findings need to know.
enum class Role : std::uint8_t {
  other,
  // Each value of the result comes from the operands' values at the same place.
  copy,  ///< Also a cast.
  add,
  sub,
  rsub,
  mul,
  div,
  addcmul,
  addcdiv,
  lerp,
  clamp,
  // These round nothing.
  move,
  lookup,
  fill,
  random,
  // These magnify an error.
  periodic,     ///< Its input counts in radians.
  exponential,  ///< Its input counts in nats.
  logarithm,    ///< Its result does.
  to_whole,
  grid_sample,
  softmax,
  spread,  ///< A variance, or a normalisation by one.
  rank,
  // The rest.
  residual_loss,  ///< It takes the difference of two operands inside.
  sum,
  product,
  sequence,
  inner_sum,  ///< It may keep a running sum in its result's format.
  batch_norm,
  fused_adam,
  fused_sgd,
  unscale,
};

/// `name` is without namespace, overload, "_foreach_" or the underscore of an in-place op.
Role role_of(std::string_view name);

inline bool is_elementwise(Role role) { return role >= Role::copy && role <= Role::clamp; }
inline bool is_addition(Role role) { return role >= Role::add && role <= Role::rsub; }
inline bool rounds_nothing(Role role) { return role >= Role::clamp && role <= Role::random; }
inline bool magnifies(Role role) { return role >= Role::periodic && role <= Role::rank; }
inline bool compares_along_rows(Role role) { return role >= Role::softmax && role <= Role::rank; }

}  // namespace amp_regress
