#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/causes/evidence.h"

namespace amp_regress {

struct ModuleChoice {
  std::vector<std::string> paths;
  std::string kind;  ///< If they are all the model's modules of one name, such as "wo": that name.
};

/// As `amp_regress.keep_in_fp32` takes them, but with the model's name ahead where paths have it.
std::vector<std::string> patterns_for(const ModuleChoice& choice, const TrainingLoop& loop);

/// The loop's settings with a patch that does this, or else with the modules intercepted.
Settings keeping_in_fp32(const ModuleChoice& choice, Trials& trials);

/// The fewest modules found whose running in fp32 cures the loop; empty if no set does.
ModuleChoice modules_that_cure(const Evidence& evidence, const std::optional<Fault>& fault,
                               Trials& trials);

/// The share of the forward pass's multiply-adds that keeping these modules in fp32 costs: their
/// own, and without autocast also those of the layers that follow their input's type.
std::optional<double> multiply_add_share(const std::vector<std::string>& chosen,
                                         const Settings& settings, const Evidence& evidence,
                                         Trials& trials);

}  // namespace amp_regress
