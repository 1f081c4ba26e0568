#pragma once

namespace amp_regress::sandbox {

/// Has a store to the mapping of a late descriptor copy the file and go on. The program's own
/// handler for SIGSEGV, whenever it is set, gets all other faults.
void catch_write_faults();

}  // namespace amp_regress::sandbox
