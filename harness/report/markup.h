#pragma once

#include <string>
#include <string_view>

namespace amp_regress {

/// Any bytes as the content of an XML or HTML element. What XML cannot hold, such as a control
/// character or broken UTF-8, becomes U+FFFD.
std::string escaped_text(std::string_view text);

/// The same for a quoted attribute, where a parser would turn line ends and tabs into spaces.
std::string escaped_attribute(std::string_view text);

}  // namespace amp_regress
