#include "harness/dispatch/kernel_body.h"

#include <c10/util/Synchronized.h>

#include <set>

namespace amp_regress {
namespace {

c10::Synchronized<std::set<std::string>>& transparent_ops() {
  static c10::Synchronized<std::set<std::string>> names;
  return names;
}

}  // namespace

KernelBody& KernelBody::current() {
  thread_local KernelBody body;
  return body;
}

void see_inside(const std::string& op_name) {
  transparent_ops().withLock([&](auto& names) { names.insert(op_name); });
}

bool is_seen_inside(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return !name.starts_with("aten::") &&
         transparent_ops().withLock([&](const auto& names) { return names.contains(name); });
}

}  // namespace amp_regress
