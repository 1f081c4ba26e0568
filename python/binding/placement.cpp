// Tells the core where each call from Python would run, and answers where a tensor is.
#include "harness/emulation/placement.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>

#include "python/binding/submodule.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

bool is_instance(py::handle value, PyObject* type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type)) != 0;
}

// The tensor, or those of a list of them. Lists of numbers are long, and not searched.
template <typename Visit>
void visit_tensors(py::handle value, Visit visit) {
  if (is_instance(value, THPVariableClass)) return visit(value);
  if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) return;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value.ptr()); ++i) {
    const py::handle item = PySequence_Fast_GET_ITEM(value.ptr(), i);
    if (is_instance(item, THPVariableClass)) {
      visit(item);
    } else if (i == 0) {
      return;
    }
  }
}

py::object call_placed(py::handle function, const py::tuple& arguments, const py::dict& keywords,
                       std::optional<Place> named) {
  Operands operands;
  bool has_parameter = false;
  const auto add = [&](py::handle tensor) {
    operands.add(THPVariable_Unpack(tensor.ptr()));
    has_parameter = has_parameter || is_instance(tensor, ParameterClass);
  };
  for (const py::handle argument : arguments) visit_tensors(argument, add);
  for (const auto& [name, argument] : keywords) visit_tensors(argument, add);
  Place place = named.value_or(operands.greatest().value_or(Place::unnamed));
  // A model that was never moved is initialised on the host, and yet computes on the emulated GPU.
  if (!named && place == Place::unnamed && is_on_gpu(place) && has_parameter &&
      operands.count() > 1) {
    place = Place::with_parameter;
  }
  const CallAt here(place, named.has_value());
  PyObject* const result = PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr());
  if (result == nullptr) throw py::error_already_set();
  // Some tensors come from no op, as in `torch.tensor` and `deepcopy`. `set_` returns its own.
  if (arguments.empty() || result != arguments[0].ptr()) {
    visit_tensors(result, [&](py::handle tensor) {
      operands.place_result(THPVariable_Unpack(tensor.ptr()), place);
    });
  }
  return py::reinterpret_steal<py::object>(result);
}

void define_placement(py::module_& module) {
  py::enum_<Place>(module, "Place")
      .value("pinned", Place::pinned)
      .value("host", Place::host)
      .value("unnamed", Place::unnamed)
      .value("with_parameter", Place::with_parameter)
      .value("gpu", Place::gpu);
  module.def("call_placed", call_placed);
  module.def("place_of", py::overload_cast<const at::Tensor&>(place_of));
  module.def("place_of", py::overload_cast<const c10::Storage&>(place_of));
  module.def("set_place", py::overload_cast<const at::Tensor&, Place>(set_place));
  module.def("set_place", py::overload_cast<const c10::Storage&, Place>(set_place));
  module.def("is_on_gpu", [](const at::Tensor& tensor) { return is_on_gpu(place_of(tensor)); });
  module.def("draws_on_gpu",
             [](const at::Tensor& tensor) { return draws_on_gpu(place_of(tensor)); });
  module.def("has_computed_on_gpu", has_computed_on_gpu);
  py::class_<Placement>(module, "Placement")
      .def_readwrite("unnamed_is_host", &Placement::unnamed_is_host)
      .def_readwrite("is_in_cuda_autocast", &Placement::is_in_cuda_autocast);
  module.def("this_thread", &Placement::current, py::return_value_policy::reference);
}

const Submodule placement{"placement", define_placement};

}  // namespace
}  // namespace amp_regress
