// The files of page/, which embed.cmake turns into constants.
#pragma once

#include <string_view>

namespace amp_regress {

// The suite's page.
extern const std::string_view page_html;
extern const std::string_view page_style;
extern const std::string_view page_script;

// That of a check or a diff.
extern const std::string_view page_run_html;
extern const std::string_view page_run_style;
extern const std::string_view page_run_script;
extern const std::string_view page_summary_style;

}  // namespace amp_regress
