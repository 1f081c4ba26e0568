// cuFFT takes fp16 and complex32, at sizes that are powers of two. Its sums are in fp16 too, in an
// order that is not published, so we round only the result and name the op as not emulated.
#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <bit>
#include <utility>

#include "harness/dispatch/op_hook.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/op_table.h"
#include "harness/emulation/placement.h"
#include "harness/emulation/rules/rule.h"
#include "harness/emulation/torch_release.h"

namespace amp_regress {
namespace {

// While a function of torch.fft runs on wide copies.
thread_local bool stands_for_fp16 = false;

bool transforms_fp16(const OpCall& call) {
  return c10::toRealValueType(call.arguments()[0].toTensor().scalar_type()) == at::kHalf;
}

void check_signal_sizes(const OpCall& call) {
  std::vector<std::int64_t> sizes;
  for (const std::int64_t axis : call.find("dim")->toIntVector()) {
    sizes.push_back(call.arguments()[0].toTensor().size(axis));
  }
  if (const c10::IValue* const last = call.find("last_dim_size")) sizes.back() = last->toInt();
  for (const std::int64_t size : sizes) {
    TORCH_CHECK(std::has_single_bit(static_cast<std::uint64_t>(size)),
                "cuFFT only supports dimensions whose sizes are powers of two when computing in "
                "half precision, but got a signal size of ",
                at::IntArrayRef(sizes));
  }
}

void run_transform(const OpCall& call) {
  if (!transforms_fp16(call) && !stands_for_fp16) return run_emulated(call);
  check_signal_sizes(call);
  Emulation::current()->note_unemulated(call.schema().name() + " (Half)");
  if (!transforms_fp16(call)) return call.run();
  const PlainOps plain;
  run_on_wide_copies(call, at::kHalf, [](const OpCall& wide) { wide.run(); });
}

void run_in_parts(const OpCall& call) {
  call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, call.stack);
}

void run_fourier_function(const OpCall& call) {
  if (Emulation::current() == nullptr || !is_on_gpu(Operands(call).place_of_op())) {
    return run_in_parts(call);
  }
  // From PyTorch 2.14, bf16 gives the results of fp32, though cuFFT may compute them in bf16.
  if (c10::IValue& input = call.arguments()[0];
      is_torch_since(14) && input.toTensor().scalar_type() == at::kBFloat16) {
    Emulation::current()->note_unemulated(call.schema().name() + " (BFloat16)");
    input = input.toTensor().to(at::kFloat);
  }
  if (!transforms_fp16(call)) return run_in_parts(call);
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(stands_for_fp16, true)] { stands_for_fp16 = outer; });
  run_on_wide_copies(call, at::kHalf, run_in_parts);
}

}  // namespace

const std::set<std::string, std::less<>>& fourier_functions() {
  static const auto names = [] {
    std::set<std::string, std::less<>> all;
    for (const char* const kind : {"fft", "ifft", "rfft", "irfft", "hfft", "ihfft"}) {
      for (const char* const axes : {"", "2", "n"}) all.insert(c10::str("fft_", kind, axes));
    }
    return all;
  }();
  return names;
}

Rule fourier_rule(std::string_view name) {
  if (name == "_fft_c2c" || name == "_fft_c2r" || name == "_fft_r2c") return run_transform;
  return fourier_functions().contains(name) ? run_fourier_function : nullptr;
}

}  // namespace amp_regress
