#pragma once

#include "harness/sandbox/view.h"

// With --write, the roles are reversed: changes reach the real files, and the tree of copies keeps
// what they replace. A placeholder that points at a real entry means that it is still as found.
namespace amp_regress::sandbox {

/// What an entry is about to lose. A new entry loses nothing, but its folder's listing changes.
enum class Loss { nothing, name, contents };

void keep_as_found(const Place& place, Loss loss);

/// Whether the command has neither made this file nor changed it.
bool is_as_found(const Place& place);

}  // namespace amp_regress::sandbox
