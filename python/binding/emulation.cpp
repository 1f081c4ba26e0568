#include "harness/emulation/emulation.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>

#include <memory>
#include <set>
#include <string>
#include <tuple>

#include "harness/emulation/gpu_generator.h"
#include "harness/gpu/gpu.h"
#include "python/binding/submodule.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

// Python decides when an object dies, and on which thread, so the emulation ends by a call.
class OpenEmulation {
 public:
  OpenEmulation(const Gpu& gpu, int rounding_variant) {
    TORCH_CHECK(gpu.emulated(), gpu.name, " is a real GPU");
    emulation_ = std::make_unique<Emulation>(*gpu.profile, rounding_variant);
  }
  // One that was never closed is still in its thread's list.
  ~OpenEmulation() { std::ignore = emulation_.release(); }
  OpenEmulation(const OpenEmulation&) = delete;
  OpenEmulation& operator=(const OpenEmulation&) = delete;

  [[nodiscard]] std::set<std::string> unemulated_ops() const {
    return emulation_ ? emulation_->unemulated_ops() : unemulated_ops_;
  }

  void close() {
    TORCH_CHECK(emulation_ && Emulation::current() == emulation_.get(),
                "emulations must end in reverse order, on the thread that began them");
    unemulated_ops_ = emulation_->unemulated_ops();
    emulation_.reset();
  }

 private:
  std::unique_ptr<Emulation> emulation_;
  std::set<std::string> unemulated_ops_;
};

void set_default_generator(py::handle generator, std::int64_t resident_threads) {
  GpuDraws& draws = GpuDraws::current();
  draws.generator =
      generator.is_none() ? std::nullopt : std::optional(THPGenerator_Unwrap(generator.ptr()));
  draws.resident_threads = resident_threads;
}

void define_emulation(py::module_& module) {
  py::class_<OpenEmulation>(module, "OpenEmulation")
      .def(py::init<const Gpu&, int>())
      .def("unemulated_ops", &OpenEmulation::unemulated_ops)
      .def("close", &OpenEmulation::close);
  module.def("set_default_generator", set_default_generator);
  module.def("make_generator", [](int device) {
    return py::reinterpret_steal<py::object>(
        THPGenerator_Wrap(make_gpu_generator(static_cast<c10::DeviceIndex>(device))));
  });
}

const Submodule emulation{"emulation", define_emulation};

}  // namespace
}  // namespace amp_regress
