#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <exception>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "harness/arithmetic/profile.h"
#include "harness/arithmetic/vector_target.h"
#include "harness/gpu/gpu.h"
#include "harness/gpu/nearest_profile.h"
#include "harness/io/input_error.h"
#include "harness/trace/numerics_revision.h"
#include "python/binding/submodule.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

auto& submodules() {
  static std::map<std::string, void (*)(py::module_&)> all;
  return all;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the signature.
void translate_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    py::set_error(PyExc_ValueError, error.what());
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

void define_gpus(py::module_& module) {
  py::class_<Gpu>(module, "Gpu", "A real or an emulated GPU.")
      .def_readonly("id", &Gpu::id)
      .def_readonly("name", &Gpu::name)
      .def_readonly("has_tensor_cores", &Gpu::has_tensor_cores)
      .def_readonly("index", &Gpu::index)
      .def_property_readonly("emulated", &Gpu::emulated)
      .def_property_readonly("has_tf32", &Gpu::has_tf32)
      .def_property_readonly("has_fp8", &Gpu::has_fp8)
      .def_property_readonly(
          "capability",
          [](const Gpu& gpu) { return std::pair(gpu.capability.major, gpu.capability.minor); })
      .def_property_readonly("profile",
                             [](const Gpu& gpu) -> py::object {
                               if (!gpu.emulated()) return py::none();
                               return py::cast(gpu.profile->name);
                             })
      .def("__hash__", [](const Gpu& gpu) { return py::hash(py::make_tuple(gpu.id, gpu.index)); })
      .def(
          "__eq__", [](const Gpu& a, const Gpu& b) { return a.id == b.id && a.index == b.index; },
          py::is_operator())
      .def("__repr__", [](const Gpu& gpu) { return "<Gpu " + gpu.id + ": " + gpu.name + ">"; });

  module.def("emulated_gpus", [] {
    std::vector<Gpu> gpus;
    for (const Profile& profile : profiles()) gpus.push_back(emulated_gpu(profile));
    return gpus;
  });
  module.def("nearest_emulated_gpu", [](const Gpu& gpu) -> py::object {
    if (!has_nearest_profile(gpu)) return py::none();
    return py::cast(emulated_gpu(nearest_profile(gpu)));
  });
  module.def("real_gpu", [](int index, std::string_view name, std::pair<int, int> capability) {
    return real_gpu(index, name, {.major = capability.first, .minor = capability.second});
  });
}

}  // namespace

Submodule::Submodule(const char* name, void (*define)(py::module_&)) {
  submodules().emplace(name, define);
}

}  // namespace amp_regress

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(amp_regress::translate_error);
  if (const char* const target = std::getenv("AMP_REGRESS_VECTOR_TARGET")) {
    amp_regress::use_vector_target(target);
  }
  module.attr("__version__") = AMP_REGRESS_VERSION;
  module.attr("numerics_revision") = amp_regress::latest_numerics_revision;
  amp_regress::define_gpus(module);
  for (const auto& [name, define] : amp_regress::submodules()) {
    py::module_ submodule = module.def_submodule(name.c_str());
    define(submodule);
  }
}
