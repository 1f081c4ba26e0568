#pragma once

#include <span>

namespace amp_regress::sandbox {

/// If this program is curl, wget or git, and was started to send something to a server that is not
/// the command's own, records that and ends with success. Otherwise these three may download.
void withhold_upload(std::span<char* const> arguments);

}  // namespace amp_regress::sandbox
