// A training loop that is written in Python, as `explain` reruns and patches it.
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "harness/diagnosis/explain.h"
#include "harness/diagnosis/fixes/verification.h"
#include "python/binding/diagnosis.h"
#include "python/binding/pickling.h"

namespace amp_regress {
namespace {

// Over amp_regress._rerun.run.Run.
class PythonRun final : public Run {
 public:
  explicit PythonRun(py::object run)
      : run_(std::move(run)), trace_(run_.attr("trace").cast<const Trace*>()) {}
  ~PythonRun() override {
    try {
      run_.attr("close")();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(run_);
    }
  }
  PythonRun(const PythonRun&) = delete;
  PythonRun& operator=(const PythonRun&) = delete;

  void step(Watch* watch) override {
    run_.attr("step")(py::cast(watch, py::return_value_policy::reference));
  }
  [[nodiscard]] double loss_scale() const override {
    return run_.attr("loss_scale")().cast<double>();
  }
  [[nodiscard]] const Trace& trace() const override { return *trace_; }
  [[nodiscard]] State state() const override { return run_.attr("state")().cast<State>(); }

 private:
  py::object run_;
  const Trace* trace_;  ///< Kept alive by `run_`.
};

// The fields of _rerun.settings.Settings.
py::tuple python_settings(const Settings& settings) {
  return py::make_tuple(Gpu(settings.gpu), name_of(settings.precision), name_of(settings.scaler),
                        settings.loss_scale, py::tuple(py::cast(settings.fp32_modules)),
                        settings.remedy, settings.patch, settings.weights_seed,
                        py::tuple(py::cast(settings.bf16_modules)));
}

// `cell` gives the precision and the scaler.
TrainingLoop new_loop(const std::string& cell, const Gpu& gpu, std::optional<double> loss_scale) {
  const CellName name = parse_cell_name(cell).value();
  return {.id = cell,
          .settings = {.gpu = gpu,
                       .precision = name.precision,
                       .scaler = name.scaler,
                       .loss_scale = loss_scale},
          .divergence = {.allows_lag = true},
          .measures_divergence = true};
}

ExplainOptions explain_options(bool search, const py::function& progress,
                               const py::function& on_known) {
  return {.search_for_fixes = search,
          .on_progress = [&progress](const std::string& trial) { progress(trial); },
          .on_known = [&on_known](const Explanation& so_far) { on_known(Explanation(so_far)); }};
}

void define_patches(py::module_& module) {
  with_site(py::class_<Wish>(module, "Wish"))
      .def(py::init([](std::string kind) { return Wish{.kind = std::move(kind)}; }))
      .def_readonly("kind", &Wish::kind)
      .def_readonly("remedy", &Wish::remedy)
      .def_property_readonly("cause", name_in(&Wish::cause))
      .def_readonly("base", &Wish::base)
      .def_readonly("problem", &Wish::problem)
      .def_property_readonly("made_at", [](const Wish& one) { return python_line(one.made_at); })
      .def_readonly("in_library", &Wish::in_library)
      .def_readonly("modules", &Wish::modules)
      .def_readonly("loss_scale", &Wish::loss_scale);
  using Text = std::string;
  py::class_<Patch>(module, "Patch")
      .def(py::init<int, Text, Text, Text, Text, Text, int>())
      .def_readonly("id", &Patch::id);
}

}  // namespace

void define_loops(py::module_& module) {
  define_patches(module);
  py::class_<TrainingLoop>(module, "TrainingLoop")
      .def(py::init(&new_loop))
      .def_readwrite("steps", &TrainingLoop::steps)
      .def_readwrite("first_step", &TrainingLoop::first_step)
      .def_readwrite("has_16_bit_weights", &TrainingLoop::has_16_bit_weights)
      .def_readwrite("casts_by_hand", &TrainingLoop::casts_by_hand)
      .def_readwrite("most_steps", &TrainingLoop::most_steps)
      .def_readwrite("is_training", &TrainingLoop::is_training)
      .def("steps_to_verify", &steps_to_verify)
      .def("set_proposer",
           [](TrainingLoop& loop, const py::function& propose) {
             loop.propose = [propose](const Wish& wish) {
               return propose(Wish(wish)).cast<std::vector<Patch>>();
             };
           })
      .def_readwrite("watch_options", &TrainingLoop::watch_options)
      .def("set_recorded_failure",
           [](TrainingLoop& loop, std::string text, int steps) {
             loop.recorded_failure = {std::move(text), steps};
           })
      .def("set_divergence_bound",
           [](TrainingLoop& loop, std::optional<double> bound) {
             loop.measures_divergence = !bound;
             loop.divergence.bound = bound.value_or(default_divergence_bound);
           })
      .def("add_remedy",
           [](TrainingLoop& loop, std::string name, std::string change, std::string pytorch,
              std::string only_for) {
             loop.remedies.push_back(
                 {std::move(name), std::move(change), std::move(pytorch), std::move(only_for)});
           })
      .def("explain",
           [](TrainingLoop loop, const py::function& new_run, bool search,
              const py::function& progress, const py::function& on_known) {
             loop.new_run = [&](const Settings& settings) -> std::unique_ptr<Run> {
               py::object run = new_run(*python_settings(settings));
               return run.is_none() ? nullptr : std::make_unique<PythonRun>(std::move(run));
             };
             return explain(loop, explain_options(search, progress, on_known));
           })
      .def("explain_watched",
           [](TrainingLoop loop, const Evidence& evidence, const py::function& run_whole,
              const py::function& progress, const py::function& on_known) {
             loop.run_whole = [&](const Settings& settings, int steps, bool is_watched) {
               return run_whole(python_settings(settings), steps, is_watched)
                   .cast<std::optional<Trial>>();
             };
             return explain(loop, explain_options(true, progress, on_known), evidence);
           })
      .def("without_reruns", &without_reruns);
  py::class_<Trial>(module, "Trial")
      .def(py::init(&trial_of), py::arg("trace"), py::arg("watch") = py::none())
      .def("add_findings_of",
           [](Trial& one, const Trial& other) {
             for (const Finding& finding : other.findings) {
               const auto is_same = [&](const Finding& known) {
                 return identity_of(known) == identity_of(finding);
               };
               if (std::ranges::none_of(one.findings, is_same)) one.findings.push_back(finding);
             }
           })
      .def_property_readonly("has_findings", [](const Trial& one) { return !one.findings.empty(); })
      .def(pickling::pickled<Trial>())
      .def_property_readonly("has_fault", [](const Trial& one) { return one.fault.has_value(); })
      .def_readonly("trace", &Trial::trace)
      .def_readonly("broke_down", &Trial::broke_down);
  py::class_<Evidence>(module, "Evidence")
      .def(py::init<>())
      .def(py::init(&evidence_from))
      .def(pickling::pickled<Evidence>())
      .def_readonly("trace", &Evidence::trace)
      .def_readwrite("nonfinite_state", &Evidence::nonfinite_state);
  module.def("first_nonfinite_in", &first_nonfinite_in);
}

}  // namespace amp_regress
