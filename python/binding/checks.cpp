// Traces, verdicts, goldens and reports, for training loops that are written in Python.
#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "harness/dispatch/op_hook.h"
#include "harness/gpu/cuda_settings.h"
#include "harness/gpu/deterministic_cuda.h"
#include "harness/gpu/installation.h"
#include "harness/io/files.h"
#include "harness/report/output_folder.h"
#include "harness/trace/acceptance.h"
#include "harness/trace/divergence.h"
#include "harness/trace/golden.h"
#include "harness/trace/trace_file.h"
#include "harness/trace/verdict.h"
#include "harness/training/gradient_record.h"
#include "harness/training/state.h"
#include "python/binding/pickling.h"
#include "python/binding/submodule.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

// For a run that was recorded without any GPU, real or emulated.
constexpr const char* plain_cpu_id = "cpu";

// A C++ guard as a context manager.
struct Scope {
  std::function<std::shared_ptr<const void>()> open;
  std::shared_ptr<const void> guard;
};

template <typename Guard>
Scope scope_of() {
  return {.open = [] { return std::make_shared<Guard>(); }};
}

void define_scopes(py::module_& module) {
  py::class_<Scope>(module, "Scope")
      .def("__enter__", [](Scope& scope) { scope.guard = scope.open(); })
      .def("__exit__", [](Scope& scope, const py::args&) { scope.guard.reset(); });
  module.def("plain_ops", &scope_of<PlainOps>);
  module.def("repeatable_cuda", &scope_of<DeterministicCuda>);
}

// Each step's gradients in full, for a golden or for the comparison with a resumed run.
class GradientDigests {
 public:
  explicit GradientDigests(const NamedParameters& parameters) : recorder_(parameters) {}

  void record(double scale) {
    latest_.loss_scale = scale;
    recorder_.record(latest_);
  }

  void add_to_last_step(Trace& trace) {
    StepRecord& step = trace.steps.at(trace.steps.size() - 1);
    trace.modules = recorder_.modules();
    latest_.module_norms.resize(trace.modules.size());
    step.grad_norm = latest_.grad_norm;
    step.grad_max = latest_.grad_max;
    step.module_norms = latest_.module_norms;
    step.digest = std::exchange(latest_, {}).digest;
  }

 private:
  GradientRecorder recorder_;
  StepRecord latest_;
};

void add_step(Trace& trace, float loss, double grad_norm, double grad_max, double loss_scale,
              bool skipped, bool changed_weights) {
  trace.steps.push_back({.loss = shortest_decimal(loss),
                         .grad_norm = grad_norm,
                         .grad_max = grad_max,
                         .loss_scale = loss_scale,
                         .skipped = skipped,
                         .changed_weights = changed_weights});
}

bool is_sound(const Trace& trace) { return outcome_of(trace, nullptr) == Outcome::healthy; }

void define_traces(py::module_& module) {
  py::class_<StepRecord>(module, "StepRecord")
      .def_readonly("loss", &StepRecord::loss)
      .def_readonly("grad_norm", &StepRecord::grad_norm)
      .def_readonly("loss_scale", &StepRecord::loss_scale)
      .def_readonly("skipped", &StepRecord::skipped)
      .def_readonly("changed_weights", &StepRecord::changed_weights);
  py::class_<Trace>(module, "Trace")
      .def(py::init<>())
      .def(pickling::pickled<Trace>())
      .def("add_step", &add_step)
      .def("clear", [](Trace& trace) { trace.steps.clear(); })
      .def_readwrite("id", &Trace::id)
      .def_readwrite("settings", &Trace::settings)
      .def_readwrite("environment", &Trace::environment)
      .def_readwrite("error", &Trace::error)
      .def_readwrite("unemulated_ops", &Trace::unemulated_ops)
      .def_readwrite("state_digest", &Trace::state_digest)
      .def("__len__", [](const Trace& trace) { return trace.steps.size(); })
      .def("__getitem__",
           [](const Trace& trace, std::ptrdiff_t i) {
             return trace.steps.at(i < 0 ? std::ssize(trace.steps) + i : i);
           })
      .def("has_broken_down", &has_broken_down)
      .def("has_ended", &has_ended)
      .def("first_bad_step", &first_bad_step)
      .def("is_sound", &is_sound);
  py::class_<GradientDigests>(module, "GradientDigests")
      .def(py::init<const NamedParameters&>())
      .def("record", &GradientDigests::record)
      .def("add_to_last_step", &GradientDigests::add_to_last_step);
  module.def("environment_of", [](const Gpu& gpu) {
    return gpu.id == plain_cpu_id ? host_environment() : environment_of(gpu);
  });
  module.def("digest_of", [](const State& state) {
    const PlainOps plain;
    return digest_of(state);
  });
}

Verdict new_verdict(const std::string& id, bool emulated) {
  const std::optional<CellName> name = parse_cell_name(id);
  if (!name) throw std::invalid_argument("not a cell name: " + id);
  return {.name = *name, .emulated = emulated, .expected = Outcome::healthy};
}

// Returns "new", "changed" or "unchanged". `rerun` takes a rounding variant.
std::string accept_golden(const Verdict& verdict, const std::string& folder,
                          const py::function& rerun) {
  const std::filesystem::path file = folder / verdict.name.file();
  std::optional<GoldenUpdate> update = update_for(verdict.trace.value(), verdict.emulated, file);
  if (!update) return "unchanged";
  std::vector<Trace> reruns;
  reruns.reserve(update->reruns.size());
  for (const int variant : update->reruns) reruns.push_back(rerun(variant).cast<Trace>());
  update->measure(reruns, /*was_warned=*/false);
  write_file(file, golden_text(update->golden));
  return update->is_new ? "new" : "changed";
}

// Without a bound, `sound_run` is asked for the control with other seeds for its weights.
void judge_python_outcome(Verdict& verdict, const Trace& trace, const Trace* control,
                          std::optional<double> bound, const py::function& sound_run) {
  verdict.trace = trace;
  if (control != nullptr) verdict.control_trace = *control;
  if (control != nullptr && !is_sound(*control)) control = nullptr;
  if (bound || control == nullptr || !is_sound(trace)) {
    return judge_outcome(verdict, trace, control, {.bound = bound.value_or(0), .allows_lag = true});
  }
  Trace latest;
  const LossComparison losses = compare_losses(trace, *control, [&](int seed) {
    latest = sound_run(seed).cast<Trace>();
    return is_sound(latest) ? &latest : nullptr;
  });
  verdict.outcome = losses.has_diverged ? Outcome::diverged : Outcome::healthy;
  if (losses.has_diverged) {
    verdict.fail("expected healthy, got diverged (" + describe(losses, measure_name(trace)) + ")");
  }
}

// A verdict travels between pytest-xdist's processes as a dict of plain values.
template <typename Visit>
void visit_fields(Verdict& verdict, bool with_traces, const Visit& visit) {
  visit("outcome", verdict.outcome);
  visit("golden", verdict.golden);
  visit("resume", verdict.resume);
  if (!with_traces) return;
  visit("trace", verdict.trace);
  visit("golden_trace", verdict.golden_trace);
  visit("control_trace", verdict.control_trace);
}

py::object packed(const Trace& trace) { return py::str(trace_text(trace)); }
py::object packed(auto enumerator) { return py::int_(static_cast<int>(enumerator)); }

void unpack(std::optional<Trace>& field, py::handle value) {
  field = parse_trace(value.cast<std::string>(), "a worker's trace");
}
template <typename Enum>
void unpack(std::optional<Enum>& field, py::handle value) {
  field = static_cast<Enum>(value.cast<int>());
}

py::dict pack_verdict(Verdict& verdict, bool with_traces) {
  py::dict fields(py::arg("id") = verdict.name.id(), py::arg("emulated") = verdict.emulated,
                  py::arg("reasons") = verdict.reasons, py::arg("notes") = verdict.notes,
                  py::arg("command") = verdict.command);
  visit_fields(verdict, with_traces, [&](const char* key, const auto& field) {
    if (field) fields[key] = packed(*field);
  });
  return fields;
}

Verdict unpack_verdict(const py::dict& fields) {
  Verdict verdict = new_verdict(fields["id"].cast<std::string>(), fields["emulated"].cast<bool>());
  verdict.reasons = fields["reasons"].cast<std::vector<std::string>>();
  verdict.notes = fields["notes"].cast<std::vector<std::string>>();
  verdict.command = fields["command"].cast<std::string>();
  verdict.status = verdict.reasons.empty() ? Status::pass : Status::fail;
  if (fields.contains("skipped")) verdict.status = Status::skip;
  visit_fields(verdict, true, [&](const char* key, auto& field) {
    if (fields.contains(key)) unpack(field, fields[key]);
  });
  return verdict;
}

void write_reports(const std::string& folder, const std::vector<py::dict>& cells, double seconds,
                   bool interrupted) {
  RunReport report{
      .environment = host_environment(), .interrupted = interrupted, .seconds = seconds};
  for (const py::dict& fields : cells) {
    const Verdict& cell = report.cells.emplace_back(unpack_verdict(fields));
    if (cell.trace) {
      report.environment.insert(cell.trace->environment.begin(), cell.trace->environment.end());
    }
  }
  write_output_folder(folder, report);
}

void define_verdicts(py::module_& module) {
  py::class_<Verdict>(module, "Verdict")
      .def(py::init(&new_verdict))
      .def_readonly("reasons", &Verdict::reasons)
      .def_readonly("notes", &Verdict::notes)
      .def_readwrite("first_step", &Verdict::first_step)
      .def_readwrite("command", &Verdict::command)
      .def("fail", &Verdict::fail)
      .def("note",
           [](Verdict& verdict, std::string note) { verdict.notes.push_back(std::move(note)); })
      .def("judge_outcome", &judge_python_outcome)
      .def("judge_resume",
           [](Verdict& verdict, const Trace& resumed, int step) {
             judge_resume(verdict, verdict.trace.value(), resumed, step);
             return verdict.resume != Match::mismatch;
           })
      .def("judge_golden",
           [](Verdict& verdict, const std::string& folder, const std::string& accept_command) {
             judge_golden(verdict, verdict.trace.value(), folder / verdict.name.file(),
                          {.accept_command = accept_command});
             if (verdict.golden == Match::missing && !verdict.emulated)
               verdict.notes.emplace_back("no golden for this GPU yet");
           })
      .def("accept_golden", &accept_golden)
      .def("pack", &pack_verdict);
  module.def("write_reports", &write_reports);
  module.def("write_file",
             [](const std::string& file, const std::string& text) { write_file(file, text); });
}

void define_checks(py::module_& module) {
  define_scopes(module);
  define_traces(module);
  define_verdicts(module);
  module.attr("default_divergence_bound") = default_divergence_bound;
  module.def("neutral_factor", &neutral_factor);
  module.def("find_real_gpus", &find_real_gpus);
  module.def("plain_cpu", [] { return Gpu{.id = plain_cpu_id, .name = "CPU"}; });
}

const Submodule checks{"checks", define_checks};

}  // namespace
}  // namespace amp_regress
