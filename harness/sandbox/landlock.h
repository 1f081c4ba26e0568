#pragma once

namespace amp_regress::sandbox {

/// Has the kernel refuse this process and its children any write that does not pass through. It
/// cannot be undone. Where the kernel has no Landlock, or one from before Linux 5.19, this only
/// records that.
void forbid_other_writes();

}  // namespace amp_regress::sandbox
