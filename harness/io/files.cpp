#include "harness/io/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>

#include "harness/io/descriptor.h"
#include "harness/io/input_error.h"

namespace amp_regress {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const fs::path& file, std::string_view action, int error) {
  throw InputError(fmt::format("{}: cannot {}: {}", file.string(), action,
                               std::generic_category().message(error)));
}

// Renaming over a link would replace the link, and not the file that it names.
fs::path target_of(const fs::path& file) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(file), error);
  if (error) fail(file, "write", error.value());
  if (fs::exists(target, error) && !fs::is_regular_file(target, error)) {
    throw InputError(fmt::format("{}: cannot write: it is not a regular file", file.string()));
  }
  return target;
}

}  // namespace

std::string read_file(const fs::path& file, std::uint64_t limit) {
  const Descriptor input(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (!input.is_open() || fstat(input.get(), &status) != 0) fail(file, "read", errno);
  const auto check_size = [&](std::uint64_t size) {
    if (size <= limit) return;
    throw InputError(
        fmt::format("{}: larger than the limit of {} MiB", file.string(), limit >> 20U));
  };
  check_size(status.st_size);

  std::string bytes;
  bytes.reserve(status.st_size);
  std::array<char, 65536> buffer{};
  while (true) {
    const ssize_t count = read(input.get(), buffer.data(), buffer.size());
    if (count == 0) return bytes;
    if (count < 0) fail(file, "read", errno);
    bytes.append(buffer.data(), count);
    check_size(bytes.size());
  }
}

void prepare_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail(folder, "make this folder", error.value());
  if (access(folder.c_str(), W_OK) != 0) fail(folder, "write in this folder", errno);
}

void prepare_file(const fs::path& file) { prepare_folder(target_of(file).parent_path()); }

void write_file(const fs::path& file, std::string_view bytes) {
  const fs::path target = target_of(file);
  prepare_folder(target.parent_path());
  const fs::path partial =
      target.parent_path() / fmt::format(".amp_regress-{:08x}.partial", std::random_device()());
  const Descriptor output(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!output.is_open()) fail(file, "write", errno);
  if (!output.write_all(bytes) || fsync(output.get()) != 0 ||
      rename(partial.c_str(), target.c_str()) != 0) {
    const int error = errno;
    unlink(partial.c_str());
    fail(file, "write", error);
  }
}

}  // namespace amp_regress
