#pragma once

#include <fcntl.h>

#include <string_view>

// Libraries that only read a file which they opened for writing still make a few calls that need a
// writable descriptor. On a late descriptor these are answered without making a copy.
namespace amp_regress::sandbox {

/// Whether the file already holds this data, but for HDF5's note that the file is open.
bool is_idle_write(int descriptor, std::string_view data, off_t offset);

/// Whether SQLite asks for this lock in order to clear away a write-ahead log that is empty.
bool is_idle_lock(int descriptor, const struct flock& range);

}  // namespace amp_regress::sandbox
