// Tracing a run, and comparing two.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "harness/compare/compare_runs.h"
#include "harness/compare/joined_run.h"
#include "harness/io/files.h"
#include "harness/report/diff_page.h"
#include "harness/report/run_diff_files.h"
#include "harness/tracing/run_tracer.h"
#include "python/binding/submodule.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

void define_run_tracer(py::module_& module) {
  py::class_<RunTracer>(module, "RunTracer")
      .def(py::init<Watch&>(), py::keep_alive<1, 2>())
      .def("note_state", &RunTracer::note_state)
      .def("note_fact", &RunTracer::note_fact)
      .def("note_inputs", &RunTracer::note_inputs)
      .def("note_outputs", &RunTracer::note_outputs)
      .def("note_losses", &RunTracer::note_losses)
      .def("end_backward", &RunTracer::end_backward)
      .def("note_gradient", &RunTracer::note_gradient)
      .def("note_update", &RunTracer::note_update)
      .def("end_step",
           [](RunTracer& tracer, const NamedTensors& trained, bool trains, bool is_skipped,
              double loss, double gradient_norm) {
             return py::bytes(tracer.end_step(trained, {trains, is_skipped, loss, gradient_norm}));
           })
      .def("describe_run", [](RunTracer& tracer, const Properties& environment) {
        return py::bytes(tracer.describe_run({.environment = environment}));
      });
}

// Paths come as bytes, since a file's name need not be UTF-8.
void define_comparing(py::module_& module) {
  define_run_tracer(module);
  module.attr("RUN_FILE") = run_file_name;
  py::class_<StoredRun>(module, "StoredRun")
      .def(py::init<std::string, std::string>())
      .def_static("in_folder",
                  [](const std::string& folder) { return StoredRun::in_folder(folder); })
      .def_property_readonly("step_count", &StoredRun::step_count)
      .def("golden", [](const StoredRun& run) { return py::bytes(golden_of(run)); });
  module.def("joined_run", [](const std::vector<std::vector<std::string>>& stages,
                              const Properties& environment, const std::vector<std::string>& gaps,
                              const std::string& error, bool reached_limit) {
    std::vector<std::vector<std::filesystem::path>> files;
    files.reserve(stages.size());
    for (const auto& stage : stages) files.emplace_back(stage.begin(), stage.end());
    return py::bytes(joined_run(files, {environment, gaps, error, reached_limit}));
  });
  module.def("write_run", [](const std::string& folder, const std::string& bytes) {
    write_file(std::filesystem::path(folder) / run_file_name, bytes);
  });
  py::class_<RunDiff>(module, "RunDiff")
      .def("fails", &RunDiff::fails)
      .def("summary_html", [](const RunDiff& diff) { return summary_html(page_of(diff)); })
      .def("json", &diff_json)
      .def("text", [](const RunDiff& diff) { return py::bytes(describe(diff)); })
      .def("write", [](const RunDiff& diff, const std::string& folder, bool with_junit) {
        write_diff_files(folder, diff);
        if (with_junit) write_golden_junit(folder, diff);
      });
  module.def("compare_runs", [](const std::string& name_a, const StoredRun& a,
                                const std::string& name_b, const StoredRun& b, bool is_golden) {
    return compare_runs({name_a, a}, {name_b, b}, is_golden ? Pairing::golden : Pairing::runs);
  });
  module.def("compare_calls", [](const std::string& name_a, const StoredRun& a,
                                 const std::string& name_b, const StoredRun& b) {
    return compare_runs({name_a, a}, {name_b, b}, Pairing::calls);
  });
}

const Submodule comparing{"comparing", define_comparing};

}  // namespace
}  // namespace amp_regress
