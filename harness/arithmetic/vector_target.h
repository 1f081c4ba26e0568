#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace amp_regress {

/// The Highway targets that this build has and this CPU can run, best first, in lower case.
/// "avx3_bf16" is "avx3" with the bf16 instructions.
std::vector<std::string> vector_targets();

/// Makes every kernel of this process use one of `vector_targets()`, in place of the best.
/// Throws InputError for another name.
void use_vector_target(std::string_view name);

}  // namespace amp_regress
