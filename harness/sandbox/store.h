#pragma once

#include <string>

#include "harness/sandbox/kernel.h"

// The store holds one copy of each real file that was changed. It is named after the original's
// inode, so all the names and descriptors of a file lead to the same copy.
//
// Functions return zero or an error number.
namespace amp_regress::sandbox {

enum class Contents { keep, discard };

/// Keeps the threads and processes that share a scratch folder from copying one entry twice.
class CopyLock {
 public:
  CopyLock();
  CopyLock(const CopyLock&) = delete;
  CopyLock& operator=(const CopyLock&) = delete;
  ~CopyLock();

 private:
  OpenFile file_;
};

/// A copy is built under this name and then renamed to `target`, so that nobody sees half of it.
std::string staging_path(const std::string& target);

/// Where the copy of the real file at `origin` is, or would be.
std::string stored_path(const std::string& origin, const struct stat& status);

/// Makes that copy unless it is there. The caller holds the lock.
int store_copy(const std::string& origin, const std::string& stored, Contents contents);

/// Holes stay holes, and the blocks are shared where the file system can do that.
int copy_file(const std::string& origin, const std::string& copy, Contents contents);

void copy_attributes(const struct stat& original, const std::string& copy);

/// Gives a stored copy the identity of its original, and returns whether it was one. SQLite stops
/// writing to a database whose inode has changed.
bool restore_file_identity(dev_t& device, ino_t& inode);

}  // namespace amp_regress::sandbox
