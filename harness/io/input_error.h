#pragma once

#include <stdexcept>

namespace amp_regress {

/// A bad call, or a file that cannot be read or written: the user can mend it, and the program
/// exits with status 2. The message names the file, the place and the cause.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file from a later release. It may well be sound, so it is never overwritten.
class NewerFormatError : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace amp_regress
