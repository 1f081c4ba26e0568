#include "harness/arithmetic/bf16_instructions.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace amp_regress::internal {
namespace {

enum class Bf16Choice : std::uint8_t { open, with, without };

// Not a guarded static, which could be left locked in the child of a fork.
std::atomic<Bf16Choice> bf16_choice = Bf16Choice::open;

#ifdef __x86_64__

/// The time of some thousand instructions, in twelve independent chains.
template <bool in_pairs>
[[gnu::target("avx512f")]] std::chrono::nanoseconds time_of_chains() {
  using Vector = float __attribute__((vector_size(64)));
  constexpr int chains = 12;
  constexpr int rounds = 500;
  const Vector zero{};
  Vector sums[chains] = {};  // NOLINT(*-avoid-c-arrays): a template argument would lose its size.
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
      if constexpr (in_pairs) {  // NOLINT(bugprone-branch-clone): it does not read assembly.
        asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(zero));
      } else {
        asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : "v"(zero));
      }
    }
  }
  return std::chrono::steady_clock::now() - start;
}

/// CPUs differ: having the instruction does not mean having units of its own for it.
bool pairs_are_quicker() {
  auto pairs = std::chrono::nanoseconds::max();
  auto singles = std::chrono::nanoseconds::max();
  for (int attempt = 0; attempt < 16; ++attempt) {
    pairs = std::min(pairs, time_of_chains<true>());
    singles = std::min(singles, time_of_chains<false>());
  }
  return 2 * pairs < 3 * singles;
}

#else

bool pairs_are_quicker() { return false; }

#endif

}  // namespace

bool has_bf16_instructions() {
#ifdef __x86_64__
  unsigned eax = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 &&
         (eax & bit_AVX512BF16) != 0;
#else
  return false;
#endif
}

bool uses_bf16_instructions() {
  if (bf16_choice == Bf16Choice::open) {
    use_bf16_instructions(has_bf16_instructions() && pairs_are_quicker());
  }
  return bf16_choice == Bf16Choice::with;
}

void use_bf16_instructions(bool wanted) {
  bf16_choice = wanted ? Bf16Choice::with : Bf16Choice::without;
}

}  // namespace amp_regress::internal
