// What the three files of the submodule `diagnosis` share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <utility>

#include "harness/diagnosis/observed/fault.h"

namespace py = pybind11;

namespace amp_regress {

void define_answers(py::module_& module);
void define_loops(py::module_& module);

// Enumerators reach Python under the names that they have in explain.json.
template <typename Owner, typename Enum>
auto name_in(Enum Owner::* member) {
  return [member](const Owner& owner) { return name_of(owner.*member); };
}

using PythonLine = std::optional<std::pair<std::string, int>>;

inline PythonLine python_line(const SourceLine& source) {
  if (source.file.empty()) return std::nullopt;
  return std::pair(std::string(source.file), source.line);
}

// `code_of` gives the CallSite.
template <typename Owner>
py::class_<Owner> with_code(py::class_<Owner> type, CallSite (*code_of)(const Owner&)) {
  return type
      .def_property_readonly("file",
                             [code_of](const Owner& one) -> py::object {
                               const std::string_view file = code_of(one).source.file;
                               return file.empty() ? py::none() : py::cast(file);
                             })
      .def_property_readonly("line",
                             [code_of](const Owner& one) -> py::object {
                               const SourceLine source = code_of(one).source;
                               return source.file.empty() ? py::none() : py::cast(source.line);
                             })
      .def_property_readonly(
          "code",
          [code_of](const Owner& one) { return source_reader().text_of(code_of(one).source); })
      .def_property_readonly(
          "called_from", [code_of](const Owner& one) { return python_line(code_of(one).caller); });
}

// For a finding that has a `site`.
template <typename Finding>
py::class_<Finding> with_site(py::class_<Finding> type) {
  return with_code<Finding>(std::move(type), [](const Finding& one) { return one.site.code; })
      .def_property_readonly("model", [](const Finding& one) { return one.site.model; })
      .def_property_readonly("rank", [](const Finding& one) { return one.site.rank.value_or(0); })
      .def_property_readonly("step", [](const Finding& one) { return one.site.step; })
      .def_property_readonly("phase", [](const Finding& one) { return name_of(one.site.phase); })
      .def_property_readonly("module", [](const Finding& one) { return one.site.module; })
      .def_property_readonly("op", [](const Finding& one) { return one.site.op; });
}

}  // namespace amp_regress
