#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "harness/arithmetic/profile.h"
#include "harness/diagnosis/findings/tape/op_role.h"

namespace amp_regress {

/// How the shadow follows an op.
enum class Treatment : std::uint8_t {
  compute,    ///< The same op, on the twins.
  move,       ///< Likewise, but it rounds nothing, so without a twin there is nothing to do.
  cast,       ///< Or a copy. The twin stays as it is.
  fresh,      ///< Its result depends on no value: a random draw, or zeros_like.
  decision,   ///< A sign, a comparison or a rounding by intent. The twin takes the real one.
  ranking,    ///< The twin takes its own values from the real indices.
  dropout,    ///< The twin takes the real mask.
  attention,  ///< These three have no kernel for fp32, and are written out.
  scaled_product,
  widening_product,  ///< It takes an `out_dtype`.
  unknown,           ///< It cannot be run again, and the twins of its inputs are lost.
};

struct OpTraits {
  std::string_view name;
  Treatment treatment = Treatment::compute;
  Role role = Role::other;
  std::optional<Operation> product;  ///< Where TF32 may apply.
  bool ignores_first = false;        ///< It overwrites its first argument unseen.
  bool self_decides = false;         ///< A backward op whose `self` only gives a mask.
  bool adds = false;                 ///< Its inputs' errors count by their size, and not as shares.
};

/// `schema` has to last.
const OpTraits& traits_of(const c10::OperatorHandle& op, const c10::FunctionSchema& schema);

}  // namespace amp_regress
