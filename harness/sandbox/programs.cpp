#include "harness/sandbox/programs.h"

#include <elf.h>
#include <algorithm>

#include <cstdlib>
#include <cstring>

#include "harness/sandbox/journal.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

std::string_view trimmed(std::string_view text) {
  const std::size_t start = text.find_first_not_of(" \t");
  return start == std::string_view::npos
             ? ""
             : text.substr(start, text.find_last_not_of(" \t") + 1 - start);
}

/// Returns the name as it is if no folder has the program, so that libc reports the failure.
std::string search_path(const char* name) {
  const char* folders = std::getenv("PATH");
  for (std::string_view rest = folders == nullptr ? "" : folders; !rest.empty();) {
    const std::string_view folder = take_until(':', rest);
    std::string path = std::string(folder.empty() ? "." : folder) + "/" + name;
    const Place place = locate(AT_FDCWD, path.c_str(), LastLink::follow);
    if (place.type == S_IFREG &&
        error_of(SYS_faccessat, AT_FDCWD, place.actual.c_str(), X_OK) == 0) {
      return path;
    }
  }
  return name;
}

/// A program without a loader does not get this library, and Go makes its own system calls.
bool bypasses_libc(std::string_view start) {
  constexpr std::string_view go_build_id{"\4\0\0\0Go\0\0", 8};
  Elf64_Ehdr header{};
  if (!start.starts_with(ELFMAG) || start.size() < sizeof(header)) return false;
  if (start.find(go_build_id) != std::string_view::npos) return true;
  std::memcpy(&header, start.data(), sizeof(header));
  for (std::size_t i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment{};
    const std::size_t offset = header.e_phoff + i * sizeof(segment);
    if (offset > start.size() - sizeof(segment)) return false;
    std::memcpy(&segment, &start[offset], sizeof(segment));
    if (segment.p_type == PT_INTERP) return false;
  }
  return true;
}

}  // namespace

Redirected redirect_program(const char* path) {
  Redirected program = redirect(Use::read, path);
  if (program.error() != 0 || program.path() == path) return program;
  struct stat wanted{};
  struct stat found{};
  const bool is_same = status_of(program.path(), wanted) == 0 &&
                       error_of(SYS_newfstatat, AT_FDCWD, path, &found, 0) == 0 &&
                       is_same_file(wanted, found);
  return is_same ? Redirected(path) : program;
}

Launch::Launch(const char* name, char* const* arguments, Search search)
    : program_(name), given_(arguments) {
  if (current_settings() == nullptr || name == nullptr) return;
  const bool is_searched = search == Search::in_path && std::strchr(name, '/') == nullptr;
  name_ = is_searched ? search_path(name) : name;
  if (is_searched && name_ == name) return;
  program_ = redirect_program(name_.c_str());
  if (error() != 0 || error_of(SYS_faccessat, AT_FDCWD, path(), X_OK) != 0) return;

  std::array<char, 4096> block;
  const OpenFile file(path(), O_RDONLY | O_NONBLOCK);
  const long size = kernel_call(SYS_read, file.get(), block.data(), block.size());
  std::string_view start(block.data(), size < 0 ? 0 : size);
  if (start.starts_with("#!")) use_interpreter(trimmed(take_until('\n', start).substr(2)));
  // ctypes asks ldconfig for a list of libraries, and ldd runs the loader itself.
  const bool is_glibcs = name_.ends_with("/ldconfig") || name_.ends_with("/ld-linux-x86-64.so.2");
  if (bypasses_libc(start) && !is_glibcs) record("static", name_);
}

void Launch::use_interpreter(std::string_view line) {
  const std::size_t end = std::min(line.find_first_of(" \t"), line.size());
  interpreter_ = line.substr(0, end);
  const Redirected interpreter = redirect_program(interpreter_.c_str());
  // The kernel would show a private script the path of its copy.
  if (interpreter.error() != 0 ||
      (interpreter.path() == interpreter_.c_str() && path() == name_.c_str()))
    return;
  program_ = interpreter;
  option_ = trimmed(line.substr(end));
  arguments_.push_back(interpreter_.data());
  if (!option_.empty()) arguments_.push_back(option_.data());
  arguments_.push_back(name_.data());
  for (char* const* each = given_; each != nullptr && *each != nullptr; ++each) {
    if (each != given_) arguments_.push_back(*each);
  }
  arguments_.push_back(nullptr);
}

}  // namespace amp_regress::sandbox
