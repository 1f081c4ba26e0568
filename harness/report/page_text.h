// What the suite's page and a run's page are both made with.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "harness/io/json_writer.h"

namespace amp_regress {

/// "0.5 nan 1024*200": a value per step, or with *N for N steps. plot.js reads it.
std::string series_text(std::span<const double> values);

/// As the content of a script element.
std::string script_data(const Json& data);

/// `form` with each `{{name}}` replaced. The slots are given in their order.
std::string filled(std::string_view form,
                   std::initializer_list<std::pair<std::string_view, std::string_view>> slots);

}  // namespace amp_regress
