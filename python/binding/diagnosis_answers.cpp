// Faults, findings, fixes and the explanation that holds them.
#include <fmt/format.h>

#include <vector>

#include "harness/diagnosis/explain.h"
#include "harness/diagnosis/explanation_page.h"
#include "harness/diagnosis/judgement.h"
#include "harness/io/printable.h"
#include "python/binding/diagnosis.h"
#include "python/binding/pickling.h"
#include "python/binding/python_frames.h"

namespace amp_regress {
namespace {

// `repr` too, so that a failed assertion or a notebook shows the finding.
template <typename Finding>
py::class_<Finding> described(py::module_& module, const char* name) {
  return py::class_<Finding>(module, name).def("__repr__", [](const Finding& one) {
    return printable(describe(one));
  });
}

RaisedError raised_error(std::string type, std::string text, const PythonLine& source,
                         const PythonLine& caller) {
  const auto kept = [](const PythonLine& line) {
    return line ? lasting_line(line->first, line->second) : SourceLine{};
  };
  return {std::move(type), std::move(text), {kept(source), kept(caller)}};
}

// By way of linecache, which knows a file's encoding, and a notebook's cells.
std::vector<std::string> python_lines(std::string_view file) {
  return py::module_::import("linecache").attr("getlines")(file).cast<std::vector<std::string>>();
}

}  // namespace

void define_answers(py::module_& module) {
  with_code<RaisedError>(py::class_<RaisedError>(module, "RaisedError"),
                         [](const RaisedError& error) { return error.code; })
      .def(py::init(&raised_error))
      .def(pickling::pickled<RaisedError>())
      .def_readonly("type", &RaisedError::type)
      .def_readonly("text", &RaisedError::text)
      .def("__repr__",
           [](const RaisedError& error) { return printable(error.type + ": " + error.text); });
  with_site(described<Fault>(module, "Fault"))
      .def_property_readonly("kind", name_in(&Fault::kind))
      .def("summary", [](const Fault& fault) { return printable(summarize(fault)); })
      .def_readonly("reference", &Fault::reference)
      .def_readonly("limit", &Fault::limit)
      .def_property_readonly("dtype", [](const Fault& fault) { return fault.result.dtype; })
      .def_property_readonly("swallowed",
                             [](const Fault& fault) { return fault.swallowed_by.has_value(); });
  py::class_<Effect>(module, "Effect")
      .def_property_readonly("on", name_in(&Effect::on))
      .def_readonly("error", &Effect::error)
      .def_readonly("without", &Effect::without)
      .def_readonly("is_estimate", &Effect::is_estimate);
  described<Measured>(module, "Measured")
      .def("summary", [](const Measured& measured) { return summarize(measured); })
      .def_readonly("gradient_error", &Measured::gradient_error)
      .def_readonly("output_error", &Measured::output_error)
      .def_readonly("gaps", &Measured::gaps);
  with_site(described<Finding>(module, "Finding"))
      .def_readonly("effect", &Finding::effect)
      .def_property_readonly("kind", name_in(&Finding::kind))
      .def_property_readonly("cause", name_in(&Finding::cause))
      .def_readonly("text", &Finding::text)
      .def_readonly("size", &Finding::size)
      .def_readonly("modules", &Finding::modules)
      .def_property_readonly("advice", &advice_on);
  module.def("describe_findings",
             [](const std::vector<Finding>& all) { return printable(describe(all)); });
  with_site(py::class_<Margin>(module, "Margin"))
      .def_readonly("dtype", &Margin::dtype)
      .def_readonly("largest", &Margin::largest)
      .def_readonly("bits", &Margin::bits)
      .def("__repr__", [](const Margin& margin) {
        return fmt::format("<Margin: {:.1f} bits at {}>", margin.bits, describe(margin.site));
      });
  py::class_<Period>(module, "Period")
      .def_readonly("first_step", &Period::first_step)
      .def_readonly("steps", &Period::steps)
      .def_readonly("forward_bits", &Period::forward_bits)
      .def_readonly("backward_bits", &Period::backward_bits)
      .def("__repr__", [](const Period& period) {
        return fmt::format("<Period from step {}: {:.1f} bits forward, {:.1f} backward>",
                           period.first_step, period.forward_bits, period.backward_bits);
      });
  described<Headroom>(module, "Headroom")
      .def_property_readonly("bits",
                             [](const Headroom& headroom) {
                               return headroom.closest.empty() ? ample_bits
                                                               : headroom.closest.front().bits;
                             })
      .def("summary", [](const Headroom& headroom) { return printable(summarize(headroom)); })
      .def_readonly("closest", &Headroom::closest)
      .def_readonly("underflow_share", &Headroom::underflow_share)
      .def_readonly("periods", &Headroom::periods);
  py::class_<Fix>(module, "Fix")
      .def_readonly("kind", &Fix::kind)
      .def_readwrite("change", &Fix::change)
      .def_readwrite("pytorch", &Fix::pytorch)
      .def_readonly("file", &Fix::file)
      .def_readonly("line", &Fix::line)
      .def_readonly("remedy", &Fix::remedy)
      .def_readonly("patch", &Fix::patch)
      .def_readonly("command", &Fix::command)
      .def_readonly("is_intercepted", &Fix::is_intercepted)
      .def_readonly("result", &Fix::result)
      .def_readonly("error_before", &Fix::error_before)
      .def_readonly("error_after", &Fix::error_after)
      .def_readonly("remaining", &Fix::remaining)
      .def_readonly("verified_steps", &Fix::verified_steps)
      .def_readonly("modules", &Fix::modules)
      .def_readonly("multiply_add_share", &Fix::multiply_add_share)
      .def_readonly("loss_scales", &Fix::loss_scales)
      .def("__repr__", [](const Fix& fix) { return "<Fix: " + fix.change + ">"; });
  described<Explanation>(module, "Explanation")
      .def_property_readonly("outcome",
                             [](const Explanation& one) {
                               const std::optional<Outcome> outcome = judge(one).outcome;
                               return outcome ? std::optional(name_of(*outcome)) : std::nullopt;
                             })
      .def_property_readonly(
          "status", [](const Explanation& one) { return static_cast<int>(judge(one).status); })
      .def_property_readonly(
          "ok", [](const Explanation& one) { return judge(one).status == ExitStatus::healthy; })
      .def_property_readonly("verdict", [](const Explanation& one) { return judge(one).verdict; })
      .def_property_readonly("headline", [](const Explanation& one) { return judge(one).headline; })
      .def_readwrite("is_command", &Explanation::is_command)
      .def_readwrite("is_training", &Explanation::is_training)
      .def_readwrite("ranks", &Explanation::ranks)
      .def_readwrite("interrupted", &Explanation::interrupted)
      .def_readwrite("reproduced", &Explanation::reproduced)
      .def_readwrite("unseen", &Explanation::unseen)
      .def_readwrite("not_checked", &Explanation::not_checked)
      .def_property_readonly("cause", name_in(&Explanation::cause))
      .def_readonly("emulated", &Explanation::emulated)
      .def_readonly("first_fault", &Explanation::first_fault)
      .def_readonly("findings", &Explanation::findings)
      .def_readonly("reason", &Explanation::reason)
      .def_readonly("gpu", &Explanation::gpu)
      .def_readonly("steps", &Explanation::steps)
      .def_readwrite("error", &Explanation::error)
      .def_readwrite("notes", &Explanation::notes)
      // As copies, which stay good when the list is replaced.
      .def_property(
          "fixes", [](const Explanation& one) { return one.fixes; },
          [](Explanation& one, std::vector<Fix> fixes) { one.fixes = std::move(fixes); })
      .def_readonly("upstream", &Explanation::upstream)
      .def("summary", [](const Explanation& one, bool all) { return summarize(one, all); })
      .def("details", &describe_in_detail)
      .def("page_html",
           [](const Explanation& one, const std::vector<std::string>& more_notes) {
             RunPage page = page_of(one, python_lines);
             page.notes.insert(page.notes.end(), more_notes.begin(), more_notes.end());
             return html_text(page);
           })
      .def("summary_html",
           [](const Explanation& one) { return summary_html(page_of(one, python_lines)); })
      .def_readonly("measured", &Explanation::measured)
      .def_readonly("headroom", &Explanation::headroom)
      .def_readonly("unemulated_ops", &Explanation::unemulated_ops)
      .def("json", &explanation_json);
  module.def("most_telling", &most_telling);
  module.def("printable", [](const py::str& text) {
    return printable(text.attr("encode")("utf-8", "backslashreplace").cast<std::string>());
  });
}

}  // namespace amp_regress
