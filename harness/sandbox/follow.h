#pragma once

#include <string>

// A check follows its command by two variables: one names the mailbox of _script/mailbox.py, and
// PYTHONPATH leads each Python to the sitecustomize there. This works without a sandbox too.
namespace amp_regress::sandbox {

inline constexpr const char* mailbox_variable = "AMP_REGRESS_CHECK";

/// Null outside a check. It outlasts a program that clears its environment.
const char* mailbox();

/// Tells the check if this library is PyTorch's, and the process never ran our sitecustomize.
void note_library(const char* name);

}  // namespace amp_regress::sandbox
