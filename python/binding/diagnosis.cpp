// Watch and explain, for training loops that are written in Python.
#include <fmt/format.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "harness/diagnosis/causes/torch_messages.h"
#include "harness/diagnosis/explain.h"
#include "harness/diagnosis/explanation_page.h"
#include "harness/diagnosis/fixes/verification.h"
#include "harness/diagnosis/judgement.h"
#include "harness/diagnosis/watch/observations.h"
#include "harness/io/printable.h"
#include "python/binding/pickling.h"
#include "python/binding/python_frames.h"
#include "python/binding/submodule.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

// Enumerators reach Python under the names that they have in explain.json.
template <typename Owner, typename Enum>
auto name_in(Enum Owner::* member) {
  return [member](const Owner& owner) { return name_of(owner.*member); };
}

// `repr` too, so that a failed assertion or a notebook shows the finding.
template <typename Finding>
py::class_<Finding> described(py::module_& module, const char* name) {
  return py::class_<Finding>(module, name).def("__repr__", [](const Finding& one) {
    return printable(describe(one));
  });
}

using PythonLine = std::optional<std::pair<std::string, int>>;

PythonLine python_line(const SourceLine& source) {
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

void define_findings(py::module_& module) {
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

void define_loops(py::module_& module) {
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

void define_diagnosis(py::module_& module) {
  define_findings(module);
  define_patches(module);
  define_loops(module);
  module.def("torch_messages_in", [](const std::string& text) {
    std::map<std::string_view, bool> found;
    for (const TorchMessage& each : torch_says::all) found[each.name] = each.is_in(text);
    return found;
  });
  module.def("read_python_frames", &read_python_frames);
  module.def("visit_frames", &visit_frames);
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
      .def("first_fault", &Watch::first_fault)
      .def("findings", &Watch::findings)
      .def("transfers",
           [](const Watch& watch) { return watch.observations().readings.transfers(); })
      .def("headroom", &Watch::headroom);
}

const Submodule diagnosis{"diagnosis", define_diagnosis};

}  // namespace
}  // namespace amp_regress
