#include "harness/training/op_recorder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/function.h>

#include "harness/io/digest.h"
#include "harness/training/tensor_summary.h"

namespace amp_regress {
namespace {

// A view computes nothing, and fresh memory holds anything.
bool computes_values(const c10::FunctionSchema& schema) {
  const std::string_view name = base_name(schema);
  const bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr &&
                       !is_written(schema.returns()[0]);
  return !is_view && name != "_unsafe_view" && !has_word(name, "empty") &&
         !has_word(name, "resize");
}

void record(const OpCall& call, std::vector<OpRecord>& records) {
  if (!computes_values(call.schema())) return;
  std::string description = call.schema().name();
  std::vector<std::uint64_t> digests;
  for (const c10::IValue& result : call.results()) {
    if (!result.isTensor()) continue;
    const at::Tensor& tensor = result.toTensor();
    if (!tensor.defined() || !tensor.is_floating_point() || tensor.layout() != at::kStrided)
      continue;
    description += fmt::format(" {}[{}]", c10::toString(tensor.scalar_type()),
                               fmt::join(tensor.sizes().vec(), ", "));
    digests.push_back(summary_of(tensor).digest);
  }
  if (digests.empty()) return;
  if (const auto node = torch::autograd::get_current_node()) description += " in " + node->name();
  records.push_back({.op = std::move(description), .digest = digest_of(digests)});
}

}  // namespace

OpObserver record_ops(std::vector<OpRecord>& records) {
  return OpObserver([&records](const OpCall& call) { record(call, records); });
}

}  // namespace amp_regress
