#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/evidence.h"

namespace amp_regress {

/// The fewest modules found whose running in fp32 cures the subject; empty if no set does.
std::vector<std::string> modules_that_cure(const Evidence& evidence,
                                           const std::optional<Fault>& fault, Trials& trials);

/// The share of the forward pass's multiply-adds that lies in these modules.
std::optional<double> multiply_add_share(const std::vector<std::string>& chosen,
                                         const std::vector<ModuleWork>& modules);

}  // namespace amp_regress
