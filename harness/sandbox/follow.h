#pragma once

// A check follows its command by two variables: one names the mailbox of _script/mailbox.py, and
// PYTHONPATH leads each Python to the sitecustomize there. This works without a sandbox too.
namespace amp_regress::sandbox {

inline constexpr const char* mailbox_variable = "AMP_REGRESS_CHECK";

/// Null outside a check. It outlasts a program that clears its environment.
const char* mailbox();

/// Tells the check of a program that starts work out of its reach, such as ssh. That work could
/// change the real files, so where they are private this returns an error number, and else zero.
int refusal_to_start(const char* path, char* const* arguments);

/// Tells the check if this library is PyTorch's, and the process never ran our sitecustomize.
void note_library(const char* name);

}  // namespace amp_regress::sandbox
