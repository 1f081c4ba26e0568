#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/sandbox/kernel.h"

// Lists this process's descriptors and mappings, and points them at other files.
namespace amp_regress::sandbox {

/// Keeps other threads from closing or unmapping what is being replaced. It does nothing in a
/// process that has not switched it on, and a thread may take it twice.
class SwapLock {
 public:
  SwapLock();
  SwapLock(const SwapLock&) = delete;
  SwapLock& operator=(const SwapLock&) = delete;
  ~SwapLock();

  static void switch_on();
  static bool is_on();

 private:
  bool is_outermost_ = false;
};

/// The mark stays with the open file through dup, fork and exec.
void mark_as_late(int descriptor);
bool is_late(int descriptor);

struct Descriptor {
  int number = -1;
  std::string path;
  struct stat file{};
  /// What /proc says about it, which includes its locks.
  std::string info;
};

/// Those of regular files that are open only for reading.
std::vector<Descriptor> descriptors_larger_than(off_t size);

struct Reopening {
  Descriptor descriptor;
  std::string target;
};

/// Each keeps its number, position, flags and locks. A late one becomes writable.
void reopen(const std::vector<Reopening>& reopenings);

struct Mapping {
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  off_t offset = 0;
  bool is_writable = false;
  std::string path;
  struct stat file{};
};

std::vector<Mapping> shared_mappings();

void remap(const Mapping& mapping, const std::string& target, bool is_writable);

/// Is mmap without the hook.
void* map(void* address, std::size_t size, int protection, int flags, int descriptor, off_t offset);

}  // namespace amp_regress::sandbox
