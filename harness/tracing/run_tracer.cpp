#include "harness/tracing/run_tracer.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/function.h>

#include <bit>
#include <cmath>

#include "harness/diagnosis/watch/observations.h"
#include "harness/io/digest.h"
#include "harness/tracing/op_graph.h"
#include "harness/tracing/tensor_sketch.h"

namespace amp_regress {
namespace {

std::uint64_t digest_of_floats(const at::Tensor& tensor) {
  const at::Tensor floats = host_floats(tensor);
  return digest_of({static_cast<const char*>(floats.const_data_ptr()), floats.nbytes()});
}

// Changes whenever the tensor does. A frozen model is not fetched from a GPU in every step.
std::uint64_t mark_of(const at::Tensor& tensor) {
  if (tensor.is_cpu() && tensor.is_non_overlapping_and_dense()) {
    return digest_of({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  const std::int64_t version = tensor.is_inference() ? 0 : tensor._version();
  return digest_of(std::array{std::bit_cast<std::uint64_t>(tensor.const_data_ptr()),
                              static_cast<std::uint64_t>(version)});
}

at::Tensor own_floats(const at::Tensor& tensor) {
  const at::Tensor floats = host_floats(tensor);
  return (floats.is_alias_of(tensor) ? floats.clone() : floats).view(-1);
}

double length_along(const at::Tensor& values, const at::Tensor& direction, double norm) {
  return norm > 0 && std::isfinite(norm) ? values.dot(direction).item<double>() / norm : 0;
}

}  // namespace

class RunTracer::Run {
 public:
  explicit Run(Watch::Observations& watch)
      : watch_(watch),
        graph_(watch.sites, [this](const at::Tensor& real) { return twin_of(real); }, open_) {}

 private:
  friend RunTracer;

  struct Trained {
    at::Tensor weight;  ///< As the step began.
    double weight_norm = 0;
    at::Tensor gradient;  ///< As it was applied.
    Probe applied;
    ProbeSite optimizer;
  };
  /// The mark of a weight or buffer, and the digest of its values.
  using Stored = std::pair<std::uint64_t, std::uint64_t>;

  [[nodiscard]] at::Tensor twin_of(const at::Tensor& real) const {
    return watch_.findings.shadow().twin_of(real);
  }
  void quietly(const auto& work);
  void before_op(const ObservedOp& op);
  void after_op(const ObservedOp& op, const OpCall& call);
  void add_state(ProbeKind kind, const std::string& name, const at::Tensor& tensor, bool may_rest);
  void add_update(const std::string& name, const at::Tensor& weight, TracedStep& step);
  [[nodiscard]] std::uint64_t bits_of(const TracedStep& step) const;

  Watch::Observations& watch_;
  OpenStep open_;
  OpGraph graph_;
  RunEncoder encoder_;
  bool has_begun_file_ = false;
  bool has_trained_ = false;
  std::int64_t failures_ = 0;
  std::string first_failure_;
  std::map<std::string, Stored> stored_;
  std::unordered_map<const void*, std::string_view> parameter_names_;

  struct Step {
    double loss_scale = 1;
    const void* storing_for = nullptr;
    bool has_had_update = false;
    std::vector<Probe> state;
    std::map<std::string, Stored> stored;
    std::map<std::string, Trained> trained;
    std::array<std::uint64_t, 2> output_bits{};  ///< In order, with and without gradients.
  } step_;
};

void RunTracer::Run::quietly(const auto& work) {
  const PlainOps plain;
  const c10::impl::ExcludeDispatchKeyGuard no_modes(
      c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot}));
  try {
    work();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    if (failures_++ == 0) first_failure_ = text.substr(0, text.find('\n'));
  }
}

// The shadow drops a gradient's twin as soon as its parameter has it.
void RunTracer::Run::before_op(const ObservedOp& op) {
  const at::Tensor parameter = watch_.sites.parameter_getting_gradient();
  const void* const key = parameter.defined() ? parameter.unsafeGetTensorImpl() : nullptr;
  const auto name = parameter_names_.find(key);
  if (name == parameter_names_.end()) {
    step_.storing_for = nullptr;
    return;
  }
  if (op.inputs().empty()) return;
  const at::Tensor& gradient = op.inputs().back().tensor;
  if (gradient.numel() != parameter.numel() || gradient.is_alias_of(parameter) ||
      std::exchange(step_.storing_for, key) == key) {
    return;
  }
  quietly([&] {
    graph_.add_result({.kind = ProbeKind::gradient, .site = {.name = name->second}}, gradient,
                      1 / step_.loss_scale);
  });
}

void RunTracer::Run::after_op(const ObservedOp& op, const OpCall& call) {
  quietly([&] {
    graph_.note(op, call, step_.loss_scale);
    // clip_grad_norm_ ends with the norm of all the gradients' norms.
    if (watch_.sites.phase() == Phase::update && !step_.has_had_update &&
        op.base_name() == "linalg_vector_norm" && !op.outputs().empty() &&
        op.outputs()[0].tensor.numel() == 1 && op.inputs()[0].tensor.dim() == 1) {
      open_.step().facts[std::string(step_facts::norm_before_clipping)] =
          op.outputs()[0].tensor.item<double>();
    }
  });
}

void RunTracer::Run::add_state(ProbeKind kind, const std::string& name, const at::Tensor& tensor,
                               bool may_rest) {
  const std::uint64_t mark = may_rest ? mark_of(tensor) : 0;
  const auto known = stored_.find(name);
  if (may_rest && known != stored_.end() && known->second.first == mark) {
    step_.stored.insert(*known);
    return;
  }
  const Sketch sketch = sketch_of(tensor, twin_of(tensor), {});
  step_.stored[name] = {mark, sketch.bits};
  step_.state.push_back({.kind = kind, .site = {.name = lasting_text(name)}, .sketch = sketch});
}

void RunTracer::Run::add_update(const std::string& name, const at::Tensor& weight,
                                TracedStep& step) {
  const auto found = step_.trained.find(name);
  if (found == step_.trained.end() || !can_sketch(weight)) return;
  Trained& trained = found->second;
  const at::Tensor change = host_floats(weight).view(-1) - trained.weight;
  Probe update{
      .kind = ProbeKind::update, .site = trained.optimizer, .sketch = sketch_of(change, {}, {})};
  update.site.name = lasting_text(name);
  update.sketch.fraction_bits = fraction_bits_of(weight.scalar_type());
  update.along_weight = length_along(change, trained.weight, trained.weight_norm);
  if (trained.gradient.defined()) {
    update.along_gradient = length_along(change, trained.gradient, trained.applied.sketch.size());
    step.probes.push_back(std::move(trained.applied));
  }
  step.probes.push_back(std::move(update));
}

// No name goes into it, and nothing that a loss scale or a checkpointed block changes.
std::uint64_t RunTracer::Run::bits_of(const TracedStep& step) const {
  std::array<std::uint64_t, 4> parts{std::bit_cast<std::uint64_t>(step.loss), step_.output_bits[0]};
  if (!step.trains) parts[1] += step_.output_bits[1];
  for (const auto& [name, stored] : step_.stored) parts[2] += step.trains ? stored.second : 0;
  for (const Probe& probe : step.probes) {
    const bool counts =
        probe.kind == ProbeKind::update ||
        (!step.is_skipped &&
         probe.kind == (step_.has_had_update ? ProbeKind::applied_gradient : ProbeKind::gradient));
    if (counts) parts[3] += probe.sketch.bits;
  }
  return digest_of(parts);
}

RunTracer::RunTracer(Watch& watch) : run_(std::make_unique<Run>(watch.observations())) {
  Run* const run = run_.get();
  run->watch_.findings.shadow().follow_every_step();
  run->watch_.before_op = [run](const ObservedOp& op) { run->before_op(op); };
  run->watch_.after_op = [run](const ObservedOp& op, const OpCall& call) {
    run->after_op(op, call);
  };
}

RunTracer::~RunTracer() {
  run_->watch_.before_op = nullptr;
  run_->watch_.after_op = nullptr;
}

void RunTracer::note_state(const NamedTensors& trained, const NamedTensors& frozen,
                           const NamedTensors& buffers) {
  Run& run = *run_;
  run.step_.state.clear();
  run.step_.stored.clear();
  run.parameter_names_.clear();
  std::unordered_set<const void*> storages;
  for (const NamedTensors* const group : {&trained, &frozen, &buffers}) {
    for (const auto& named : *group) {
      const at::Tensor& tensor = named.second;
      if (!can_sketch(tensor)) continue;
      storages.insert(storage_key(tensor));
      run.quietly([&] {
        run.add_state(group == &buffers ? ProbeKind::buffer : ProbeKind::weight, named.first,
                      tensor,
                      /*may_rest=*/group == &frozen || (group == &buffers && tensor.is_cpu()));
        if (group != &trained) return;
        const Probe& probe = run.step_.state.back();
        run.parameter_names_.emplace(tensor.unsafeGetTensorImpl(), probe.site.name);
        run.step_.trained[named.first] = {own_floats(tensor), probe.sketch.size()};
      });
    }
  }
  run.graph_.name_state(std::move(storages));
}

void RunTracer::note_fact(const std::string& name, double value) {
  run_->open_.step().facts.insert_or_assign(name, value);
}

void RunTracer::note_inputs(const std::string& module, const NamedTensors& inputs,
                            bool is_evaluation) {
  Run& run = *run_;
  run.graph_.begin_pass(is_evaluation);
  run.quietly([&] {
    ProbeSite site = run.open_.site_at(source_reader().current().source);
    site.name = lasting_text(module);
    for (const auto& [label, tensor] : inputs) {
      site.op = lasting_text(label);
      run.graph_.add_input(site, tensor);
    }
  });
}

void RunTracer::note_outputs(const std::string& module, const NamedTensors& outputs) {
  Run& run = *run_;
  if (torch::autograd::get_current_node() != nullptr) return;
  Probe probe{.kind = ProbeKind::output,
              .site = {.name = lasting_text(module)},
              .is_evaluation = run.graph_.is_evaluating(),
              .is_outermost = !run.watch_.sites.is_in_module()};
  run.quietly([&] {
    for (const auto& [label, tensor] : outputs) {
      probe.site.op = lasting_text(label);
      run.graph_.add_result(probe, tensor);
      if (!probe.is_outermost || !can_sketch(tensor)) continue;
      std::uint64_t& bits = run.step_.output_bits.at(probe.is_evaluation ? 1 : 0);
      bits = digest_of(std::array{bits, digest_of_floats(tensor)});
    }
  });
}

void RunTracer::note_losses(const std::vector<at::Tensor>& losses, double loss_scale) {
  Run& run = *run_;
  run.step_.loss_scale = std::isnormal(loss_scale) ? loss_scale : 1;
  run.quietly([&] {
    const Probe probe{.kind = ProbeKind::loss,
                      .site = run.open_.site_at(source_reader().current().source)};
    for (const at::Tensor& loss : losses) {
      if (loss.numel() == 1) run.graph_.add_result(probe, loss, 1 / run.step_.loss_scale);
    }
  });
}

void RunTracer::end_backward() { run_->graph_.end_backward(); }

void RunTracer::note_gradient(const std::string& name, const at::Tensor& gradient) {
  run_->quietly([&] {
    run_->graph_.add_result({.kind = ProbeKind::gradient, .site = {.name = lasting_text(name)}},
                            gradient);
  });
}

void RunTracer::note_update(
    const std::string& optimizer,
    const std::vector<std::tuple<std::string, at::Tensor, std::string>>& parameters,
    const NamedTensors& state, double scale) {
  Run& run = *run_;
  run.step_.has_had_update = true;
  run.quietly([&] {
    ProbeSite site = run.open_.site_at(source_reader().current().source);
    site.op = lasting_text(optimizer);
    for (const auto& [name, gradient, settings] : parameters) {
      const auto found = run.step_.trained.find(name);
      if (found == run.step_.trained.end() || !can_sketch(gradient)) continue;
      Run::Trained& trained = found->second;
      site.arguments = lasting_text(settings);
      trained.optimizer = site;
      trained.gradient = own_floats(gradient);
      if (scale != 1) trained.gradient.div_(scale);
      trained.applied = {.kind = ProbeKind::applied_gradient,
                         .site = {.name = lasting_text(name)},
                         .sketch = sketch_of(trained.gradient, {}, {})};
    }
    for (const auto& [key, tensor] : state) {
      if (!can_sketch(tensor)) continue;
      run.open_.add({.kind = ProbeKind::optimizer_state, .site = {.name = lasting_text(key)}},
                    tensor, {});
    }
  });
}

std::string RunTracer::end_step(const NamedTensors& trained, const Ending& ending) {
  Run& run = *run_;
  TracedStep step = run.open_.close();
  step.trains = ending.trains;
  run.has_trained_ = run.has_trained_ || ending.trains;
  step.is_skipped = ending.is_skipped;
  step.loss = ending.loss;
  step.gradient_norm = ending.gradient_norm;
  std::ranges::move(run.step_.state, std::back_inserter(step.probes));
  for (const auto& named : trained) {
    if (step.trains) run.quietly([&] { run.add_update(named.first, named.second, step); });
  }
  step.bits = run.bits_of(step);
  if (!run.step_.stored.empty()) run.stored_ = std::move(run.step_.stored);
  run.step_ = {};
  run.graph_.end_step();
  const bool is_first = !std::exchange(run.has_begun_file_, true);
  step.begins_process = is_first;
  return (is_first ? RunEncoder::start() : "") + run.encoder_.block_of(step);
}

std::string RunTracer::describe_run(RunFacts facts) {
  Run& run = *run_;
  if (run.failures_ > 0) {
    facts.gaps.push_back(fmt::format("{} tensors that could not be read; the first gave: {}",
                                     run.failures_, run.first_failure_));
  }
  if (!run.has_trained_ && run.graph_.has_ops_after_model()) {
    facts.gaps.emplace_back("what the script computes from a model's outputs, outside any module");
  }
  if (!run.open_.step().probes.empty()) facts.gaps.emplace_back("what ran after the last step");
  const bool is_first = !std::exchange(run.has_begun_file_, true);
  return (is_first ? RunEncoder::start() : "") + run.encoder_.block_of(facts);
}

}  // namespace amp_regress
