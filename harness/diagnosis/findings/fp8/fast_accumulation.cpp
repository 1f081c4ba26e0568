// With use_fast_accum, Ada and Hopper keep a whole sum to 13 fraction bits, and cut each product to
// that sum's last place. A long sum of one sign therefore falls short.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include "harness/diagnosis/findings/fp8/measurements.h"
#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/op_table.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr Rule fast_accumulation_rule{FindingKind::long_sums, Cause::fp8_fast_accumulation};

// A term loses at most 2^-13 of the sum, so fewer cannot do that much.
constexpr std::int64_t fewest_fast_terms = 320;

// An observer's own ops bypass the hook, and with it any emulation.
at::Tensor result_with_promotion(const ObservedOp& op, const OpCall& call) {
  torch::jit::Stack stack = op.arguments();
  const OpCall again{call.op, call.remaining_keys, stack};
  *again.find("use_fast_accum") = false;
  if (c10::IValue* const out = again.find("out")) *out = at::empty_like(out->toTensor());
  Emulation::current() != nullptr&& op.outputs()[0].tensor.is_cpu() ? run_emulated(again)
                                                                    : call.op.callBoxed(stack);
  return stack.back().toTensor();
}

}  // namespace

std::optional<Fp8Measurement> measure_fast_accumulation(const ObservedOp& op, const OpCall& call) {
  const auto flag = op.schema().argumentIndexWithName("use_fast_accum");
  const std::int64_t terms = op.arguments()[0].toTensor().size(-1);
  if (!flag || !op.arguments()[*flag].toBool() || terms < fewest_fast_terms) return std::nullopt;
  const at::Tensor promoted = result_with_promotion(op, call).to(at::kDouble);
  const at::Tensor error = (op.outputs()[0].tensor.to(at::kDouble) - promoted).norm();
  const auto judge = [terms](std::span<const float> numbers, const Site& site, Tally& tally) {
    if (!(numbers[0] >= thresholds::harmful_accumulation_error)) {
      return tally.note_sound(fast_accumulation_rule, site);
    }
    tally.note_damage(fast_accumulation_rule,
                      {.site = site,
                       .size = numbers[0],
                       .text = fmt::format("with use_fast_accum, these sums of {} fp8 products end "
                                           "{} away from what they are without it",
                                           terms, percent(numbers[0])),
                       .effect = {.on = made_in(site.phase),
                                  .error = numbers[0],
                                  .subject = "the sums",
                                  .cure = "without fast accumulation"}});
  };
  return Fp8Measurement{.numbers = (error / promoted.norm()).reshape({1}), .judge = judge};
}

}  // namespace amp_regress
