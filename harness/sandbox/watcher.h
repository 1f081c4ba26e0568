#pragma once

// A process that has a late descriptor must learn at once when another one writes the file. The
// processes share a counter of copies. Each has a thread that waits on it, and that holds a lock
// on the byte whose offset is the count that it has caught up with. A process that ends loses its
// lock, so nobody waits for it.
namespace amp_regress::sandbox {

/// From now on, this process and its forks call the function whenever the watchers are woken.
void watch_for_copies(void (*catch_up)());

/// Returns when the other processes have caught up.
void wake_watchers();

}  // namespace amp_regress::sandbox
