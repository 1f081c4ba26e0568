// Lets Python say that its ops are the body of a Triton kernel.
#include <pybind11/pybind11.h>

#include "harness/dispatch/kernel_body.h"
#include "python/binding/submodule.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

void define_kernels(py::module_& module) {
  py::class_<KernelBody>(module, "KernelBody")
      .def_readwrite("is_running", &KernelBody::is_running)
      .def_readwrite("is_provisional", &KernelBody::is_provisional)
      .def_readwrite("saw_nonfinite", &KernelBody::saw_nonfinite);
  module.def("kernel_body", &KernelBody::current, py::return_value_policy::reference);
  module.def("see_inside", see_inside);
}

const Submodule kernels{"kernels", define_kernels};

}  // namespace
}  // namespace amp_regress
