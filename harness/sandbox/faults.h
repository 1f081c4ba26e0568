#pragma once

#include <csignal>

namespace amp_regress::sandbox {

/// Has a store to the mapping of a late descriptor copy the file and go on. The program's own
/// handler for SIGSEGV, whenever it is set, gets all other faults.
void catch_write_faults();

/// Keeps this handler for SIGSYS. LLVM, inside Triton, would put its crash handler in its place.
void catch_traps(const struct sigaction& action);

}  // namespace amp_regress::sandbox
