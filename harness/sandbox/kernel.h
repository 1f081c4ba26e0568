#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <string>
#include <string_view>
#include <vector>

// The sandbox's own file operations are system calls, because libc's functions lead back into it.
namespace amp_regress::sandbox {

/// Does what libc's syscall() does, which has a hook too.
template <typename... Arguments>
long kernel_call(long call, Arguments... arguments) {
  // A C cast takes numbers, pointers and nullptr alike.
  const std::array<long, 6> words{(long)arguments...};  // NOLINT(*-c-style-cast)
  long result = call;
  __asm__ volatile("mov %4, %%r10; mov %5, %%r8; mov %6, %%r9; syscall"
                   : "+a"(result)
                   : "D"(words[0]), "S"(words[1]), "d"(words[2]), "g"(words[3]), "g"(words[4]),
                     "g"(words[5])
                   : "rcx", "r8", "r9", "r10", "r11", "memory", "cc");
  if (result >= 0 || result < -4095) return result;
  errno = static_cast<int>(-result);
  return -1;
}

/// Returns zero, or the error number.
template <typename... Arguments>
int error_of(long call, Arguments... arguments) {
  return kernel_call(call, arguments...) < 0 ? errno : 0;
}

/// Fails in the manner of libc.
inline int fail(int error) {
  errno = error;
  return -1;
}

inline void pause_briefly() {
  constexpr timespec tenth_of_millisecond{0, 100'000};
  kernel_call(SYS_nanosleep, &tenth_of_millisecond, nullptr);
}

/// Owns a file descriptor, which is negative if opening failed.
class OpenFile {
 public:
  explicit OpenFile(long descriptor) : descriptor_(static_cast<int>(descriptor)) {}
  OpenFile(const std::string& path, int flags, mode_t mode = 0600)
      : OpenFile(kernel_call(SYS_openat, AT_FDCWD, path.c_str(), flags | O_CLOEXEC, mode)) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() {
    const int error = errno;
    if (descriptor_ >= 0) kernel_call(SYS_close, descriptor_);
    errno = error;
  }

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

/// Returns the target of a symbolic link, or an empty string if there is no such link.
inline std::string link_target(const std::string& path, int folder = AT_FDCWD) {
  std::array<char, PATH_MAX> target;
  const long size = kernel_call(SYS_readlinkat, folder, path.c_str(), target.data(), target.size());
  return size < 0 ? std::string() : std::string(target.data(), size);
}

inline int status_of(const std::string& path, struct stat& status, int folder = AT_FDCWD) {
  return error_of(SYS_newfstatat, folder, path.c_str(), &status,
                  AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
}

inline bool exists(const std::string& path) {
  struct stat status{};
  return status_of(path, status) == 0;
}

inline bool is_same_file(const struct stat& one, const struct stat& other) {
  return one.st_dev == other.st_dev && one.st_ino == other.st_ino;
}

/// Returns nothing if the file cannot be read.
std::string contents_of(const std::string& path);

/// Adds the names in a folder, each with a slash in front. Returns zero, or the error number.
int list_folder(const std::string& path, std::vector<std::string>& names);

/// Removes the text up to the separator and the separator itself, and returns that text.
std::string_view take_until(char separator, std::string_view& text);

/// Returns the number at the start of the text, or zero.
unsigned long number_in(std::string_view text, int base = 10);

inline std::string descriptor_link(int descriptor) {
  return "/proc/self/fd/" + std::to_string(descriptor);
}

/// Whether `path` is `folder` or lies below it. Both are absolute and canonical.
inline bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

/// The root is the empty string here, so that a slash and a name can be added to any folder.
inline std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

inline std::string or_root(const std::string& path) { return path.empty() ? "/" : path; }

}  // namespace amp_regress::sandbox
