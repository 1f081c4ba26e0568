#pragma once

#include <string>
#include <string_view>

// What the sandbox tells the verdict, and the user.
namespace amp_regress::sandbox {

/// Adds a record to the journal, which `_script/sandbox/journal.py` reads.
void record(std::string_view kind, std::string_view text = "");

/// Writes a line to the standard error, with control characters escaped.
void say(std::string_view text);

/// `creation` is of a file that must not exist yet, which is how temporary files are made.
enum class Change { creation, write, removal };

/// Tells the user about the private copies, if this is the command's first change that matters.
void announce(const std::string& seen, Change change);

/// Notes where the user reads, so that no announcement goes into output that a script captures.
void remember_error_stream();

bool is_bytecode(std::string_view path);

}  // namespace amp_regress::sandbox
