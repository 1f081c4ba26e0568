#pragma once

namespace amp_regress::internal {

/// Whether the CPU has AVX512-BF16. Ask only once it is known to run AVX-512.
bool has_bf16_instructions();

/// Whether the estimates use them, which changes no result. Until `use_bf16_instructions` is
/// called, they do if this CPU runs one quicker than the two fused multiply-adds that it replaces.
bool uses_bf16_instructions();

void use_bf16_instructions(bool wanted);

}  // namespace amp_regress::internal
