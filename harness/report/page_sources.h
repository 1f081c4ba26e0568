// The files of page/, which embed.cmake turns into constants.
#pragma once

#include <string_view>

namespace amp_regress {

extern const std::string_view
    page_html;  ///< With {{style}}, {{data}} and {{script}}, in this order.
extern const std::string_view page_style;
extern const std::string_view page_script;

}  // namespace amp_regress
