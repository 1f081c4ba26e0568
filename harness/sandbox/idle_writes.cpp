#include "harness/sandbox/idle_writes.h"

#include "harness/sandbox/late_copies.h"
#include "harness/sandbox/view.h"

namespace amp_regress::sandbox {
namespace {

std::string read_at(int descriptor, std::size_t size, off_t offset) {
  std::string data(size, '\0');
  const long count = kernel_call(SYS_pread64, descriptor, data.data(), size, offset);
  data.resize(count < 0 ? 0 : count);
  return data;
}

/// The offsets are those of the HDF5 File Format Specification, under "Superblock".
bool only_marks_hdf5_as_open(std::string held, std::string_view data) {
  constexpr std::size_t shortest = 24;
  constexpr std::size_t checksum_size = 4;
  if (!held.starts_with("\x89HDF\r\n\x1a\n") || held.size() < shortest) return false;
  const bool has_checksum = held[8] >= 2;
  held[has_checksum ? 11 : 20] = 1;
  return held.size() == data.size() &&
         held.starts_with(data.substr(0, data.size() - (has_checksum ? checksum_size : 0)));
}

}  // namespace

bool is_idle_write(int descriptor, std::string_view data, off_t offset) {
  if (data.size() > large_size || (kernel_call(SYS_fcntl, descriptor, F_GETFL) & O_APPEND) != 0) {
    return false;
  }
  const std::string held = read_at(descriptor, data.size(), offset);
  return held == data || only_marks_hdf5_as_open(held, data);
}

bool is_idle_lock(int descriptor, const struct flock& range) {
  // Byte 18 of the header is 2 in a database with a write-ahead log.
  const std::string header = read_at(descriptor, 19, 0);
  if (!header.starts_with("SQLite format 3") || header.back() != 2) return false;
  const std::string path = actual_path_of(descriptor) + "-wal";
  const Place log = locate(AT_FDCWD, path.c_str(), LastLink::follow);
  return range.l_type == F_WRLCK && log.type == S_IFREG && log.size == 0;
}

}  // namespace amp_regress::sandbox
