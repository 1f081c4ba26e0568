#pragma once

#include <string>
#include <type_traits>
#include <utility>

#include "harness/sandbox/view.h"

// These functions decide which path a call gets in place of the script's, and copy what it changes.
namespace amp_regress::sandbox {

enum class Use { read, change_attributes, create, unlink, remove_folder };

class Redirected {
 public:
  /// Leaves the path as it is.
  explicit Redirected(const char* path) : original_(path) {}
  Redirected(int error, std::string path) : error_(error), path_(std::move(path)) {}

  int error() const { return error_; }
  const char* path() const { return path_.empty() ? original_ : path_.c_str(); }

  /// Calls a function of libc with the path, or fails as that function would.
  template <typename Call>
  auto then(Call call) const {
    using Result = decltype(call(original_));
    if (error_ == 0) return call(path());
    errno = error_;
    if constexpr (std::is_pointer_v<Result>) {
      return Result{};
    } else {
      return Result{-1};
    }
  }

 private:
  const char* original_ = nullptr;
  int error_ = 0;
  std::string path_;
};

/// `flags` may have AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH.
Redirected redirect(Use use, const char* path, int folder = AT_FDCWD, int flags = 0);

/// `flags` are those of open().
Redirected redirect_open(const char* path, int folder, int flags);

/// Returns the real path of the file if this call should get a late descriptor, or else nothing.
std::string path_to_open_late(const char* path, int folder, int flags);

/// A descriptor that is open for reading is enough to change a real file's attributes. For such a
/// descriptor this returns the path of a copy, and for any other a null path.
Redirected redirect_descriptor(int descriptor);

struct RedirectedPair {
  Redirected from;
  Redirected to;
};

RedirectedPair redirect_rename(int from_folder, const char* from, int to_folder, const char* to,
                               unsigned flags);

}  // namespace amp_regress::sandbox
