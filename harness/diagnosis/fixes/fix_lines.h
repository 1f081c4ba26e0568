// The PyTorch code that goes with a fix which has no patch.
#pragma once

#include <string>
#include <string_view>

#include "harness/diagnosis/fixes/module_search.h"

namespace amp_regress {

inline constexpr const char* scaler_lines = R"(scaler = torch.amp.GradScaler("cuda")
scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update())";

std::string lines_for_fp32(const ModuleChoice& modules, const TrainingLoop& loop);

/// `dtype` as torch names it.
std::string lines_for_format(std::string_view dtype, const TrainingLoop& loop,
                             bool converts_weights);

}  // namespace amp_regress
