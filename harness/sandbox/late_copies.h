#pragma once

#include <sys/types.h>

#include <cstddef>
#include <string>

// Data sets are often opened for writing and only read. A large file is therefore opened read-only,
// with a mark on the descriptor, and copied late: when a write fails, or a store to its mapping
// faults. Every process then moves its descriptors and mappings over to the copy.
namespace amp_regress::sandbox {

/// A smaller file is copied when it is opened, which takes about a millisecond.
inline constexpr off_t large_size = 1 << 20;

/// Stands in for opening the real file at `path` for writing.
int open_late(const std::string& path, int flags);

/// Copies the file of a late descriptor, which is writable afterwards. Returns an error number.
int copy_for_descriptor(int descriptor);

/// Returns whether the address lay in the mapping of a late descriptor, and is now writable.
bool copy_for_address(const void* address);

/// Stands in for a shared, writable mapping of a late descriptor.
void* map_late(void* address, std::size_t size, int protection, int flags, int descriptor,
               off_t offset);

/// Has all processes move to the copies of large files, and waits for them.
void publish_copies();

}  // namespace amp_regress::sandbox
