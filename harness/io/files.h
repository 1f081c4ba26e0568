#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace amp_regress {

inline constexpr std::uint64_t text_file_limit = std::uint64_t{1} << 30;

/// The file's bytes. Throws InputError if it cannot be read, or holds more than `limit`.
std::string read_file(const std::filesystem::path& file, std::uint64_t limit = text_file_limit);

/// Replaces the file in one step, making its folder if need be: after a crash or a full disk it is
/// whole, old or new. Throws InputError.
void write_file(const std::filesystem::path& file, std::string_view bytes);

/// Makes the folder, and throws InputError now if writing in it would fail later.
void prepare_folder(const std::filesystem::path& folder);

/// The same for one file.
void prepare_file(const std::filesystem::path& file);

}  // namespace amp_regress
