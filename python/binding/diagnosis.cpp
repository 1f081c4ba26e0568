// The submodule `diagnosis`, and its watch.
#include "python/binding/diagnosis.h"

#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <map>
#include <vector>

#include "harness/diagnosis/causes/torch_messages.h"
#include "harness/diagnosis/watch/observations.h"
#include "python/binding/python_frames.h"
#include "python/binding/submodule.h"

namespace amp_regress {
namespace {

void define_diagnosis(py::module_& module) {
  define_answers(module);
  define_loops(module);
  module.def("torch_messages_in", [](const std::string& text) {
    std::map<std::string_view, bool> found;
    for (const TorchMessage& each : torch_says::all) found[each.name] = each.is_in(text);
    return found;
  });
  module.def("read_python_frames", &read_python_frames);
  module.def("visit_frames", &visit_frames);
  py::class_<LearningRate>(module, "LearningRate").def(py::init<double, double>());
  py::class_<WatchOptions>(module, "WatchOptions")
      .def(py::init([](const std::vector<std::string>& allow, bool names_models,
                       std::optional<int> rank, bool defers_cpu, bool reads_once_a_step) {
             return WatchOptions{AllowList(allow), names_models, rank, defers_cpu,
                                 reads_once_a_step};
           }),
           py::arg("allow") = std::vector<std::string>(), py::arg("names_models") = false,
           py::arg("rank") = py::none(), py::arg("defers_cpu") = false,
           py::arg("reads_once_a_step") = false);
  py::class_<Watch>(module, "Watch")
      .def(py::init<const WatchOptions&>(), py::arg("options") = WatchOptions{})
      .def("multiply_adds",
           [](const Watch& watch) {
             double sum = 0;
             for (const auto& one : watch.observations().sites.modules()) sum += one.multiply_adds;
             return sum;
           })
      .def("set_rank",
           [](const Watch& watch, int rank) { watch.observations().sites.set_rank(rank); })
      .def("has_updated_weights",
           [](const Watch& watch) { return watch.observations().sites.has_updated_weights(); })
      .def("note_schedule_ahead", [](const Watch& watch) { ++watch.observations().schedule_lead; })
      .def("narrow_dtype",
           [](const Watch& watch) { return watch.observations().sites.narrow_dtype(); })
      .def("has_fp8_products",
           [](const Watch& watch) {
             return std::ranges::any_of(watch.observations().sites.modules(),
                                        [](const ModuleWork& one) { return one.in_fp8 > 0; });
           })
      .def("stop", &Watch::stop)
      .def("enter_module", &Watch::enter_module)
      .def("leave_module", &Watch::leave_module)
      .def("wants_outputs", &Watch::wants_outputs)
      .def("note_outputs", &Watch::note_outputs)
      .def("measured", &Watch::measured)
      .def("name_tensors", &Watch::name_tensors)
      .def("begin_step", &Watch::begin_step)
      .def("set_loss_scale", &Watch::set_loss_scale)
      .def("note_learning_rates", &Watch::note_learning_rates)
      .def("first_fault", &Watch::first_fault)
      .def("findings", &Watch::findings)
      .def("transfers",
           [](const Watch& watch) { return watch.observations().readings.transfers(); })
      .def("headroom", &Watch::headroom);
}

const Submodule diagnosis{"diagnosis", define_diagnosis};

}  // namespace
}  // namespace amp_regress
