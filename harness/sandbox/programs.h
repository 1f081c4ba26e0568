#pragma once

#include <string>
#include <vector>

#include "harness/sandbox/redirect.h"

namespace amp_regress::sandbox {

/// A real program keeps the path that it was called by, because scripts look beside their $0.
Redirected redirect_program(const char* path);

enum class Search { no, in_path };

/// What the kernel has to be given to start a program. The kernel and libc see only the real
/// files, while the command may have made the program, or the interpreter that it names.
class Launch {
 public:
  Launch(const char* name, char* const* arguments, Search search);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  int error() const { return program_.error(); }
  const char* path() const { return program_.path(); }
  char* const* arguments() const { return arguments_.empty() ? given_ : arguments_.data(); }

 private:
  void use_interpreter(std::string_view line);

  Redirected program_;
  char* const* given_;
  std::string name_;
  std::string interpreter_;
  std::string option_;
  std::vector<char*> arguments_;
};

}  // namespace amp_regress::sandbox
