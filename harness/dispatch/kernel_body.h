#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

namespace amp_regress {

/// This thread's state while it runs the body of a Triton kernel as ATen ops.
struct KernelBody {
  bool is_running = false;
  /// A block has lanes that a mask discards later, and those may hold anything. So a provisional op
  /// is not judged. Once the value of a lane is stored, the op that spoiled it is run again.
  bool is_provisional = false;
  /// A watch sets this when a provisional op gives a non-finite value.
  bool saw_nonfinite = false;

  static KernelBody& current();
};

/// From now on, observers see the ops inside this custom op, such as "mylib::norm", and not the op.
void see_inside(const std::string& op_name);
bool is_seen_inside(const c10::OperatorHandle& op);

}  // namespace amp_regress
