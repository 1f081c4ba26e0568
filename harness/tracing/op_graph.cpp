#include "harness/tracing/op_graph.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "harness/diagnosis/observed/masks.h"
#include "harness/io/digest.h"
#include "harness/tracing/tensor_sketch.h"

namespace amp_regress {
namespace {

// Single ops are nine tenths of a trace, so a long run only has them for this many steps.
constexpr int steps_with_single_ops = 100;

void visit_sketchable(const c10::IValue& value, const auto& visit) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (can_sketch(tensor) && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) visit(tensor);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) visit_sketchable(item, visit);
  }
}

std::vector<at::Tensor> tensors_from(const ObservedOp& op, const OpCall& call) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& result : call.results()) {
    visit_sketchable(result, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  if (tensors.empty()) {
    for (const Operand& output : op.outputs()) tensors.push_back(output.tensor);
  }
  return tensors;
}

bool only_copies(const ObservedOp& op, const at::Tensor& result) {
  return (op.base_name() == "_to_copy" || op.base_name() == "clone") &&
         (op.inputs().empty() || result.is_floating_point());
}

// Its result depends on no value, as that of zeros_like does not.
bool takes_only_shape(const ObservedOp& op) {
  const std::string_view name = op.base_name();
  return name.starts_with("new_") || name.ends_with("_like") || name == "zero" || name == "fill";
}

// Whether it puts values into its first argument, and leaves the others there unread.
bool fills_in(const ObservedOp& op) {
  const std::string_view name = op.base_name();
  return op.schema().is_mutable() && !has_word(name, "add") &&
         (has_word(name, "put") || has_word(name, "scatter") || has_word(name, "copy") ||
          has_word(name, "fill"));
}

double dropout_inside(const ObservedOp& op) {
  const auto index = op.schema().argumentIndexWithName("dropout_p");
  return index && op.arguments()[*index].isDouble() ? op.arguments()[*index].toDouble() : 0;
}

// The numbers, flags and words among its arguments that are not the defaults.
std::string plain_arguments(const ObservedOp& op) {
  std::string text;
  for (std::size_t i = 0; i < op.arguments().size(); ++i) {
    const c10::IValue& value = op.arguments()[i];
    const c10::Argument& formal = op.schema().arguments()[i];
    const std::string& name = formal.name();
    std::string shown;
    if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      if (tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
          !tensor.is_complex()) {
        shown = fmt::format("{:.7g}", tensor.item<double>());
      }
    } else if (value.isDouble()) {
      shown = fmt::format("{:.7g}", value.toDouble());
    } else if (value.isString()) {
      shown = value.toStringRef();
    } else if (value.isBool() && name != "pin_memory" && name != "half_to_float") {
      shown = value.toBool() ? "True" : "False";
    } else if (value.isInt() && !name.ends_with("dtype") && name != "layout" &&
               name != "memory_format") {
      shown = std::to_string(value.toInt());
    }
    if (shown.empty() || (!value.isTensor() && formal.default_value() == value)) continue;
    text += fmt::format("{}{}={}", text.empty() ? "" : ", ", name, shown);
  }
  return text;
}

// Fused attention returns the seed and the offset from which it drew its mask.
at::Tensor digest_of_seeds(const std::vector<at::Tensor>& results) {
  std::string bytes;
  for (const at::Tensor& result : results) {
    if (result.is_floating_point() || result.element_size() != 8 || result.numel() > 2) continue;
    const at::Tensor words = result.cpu().contiguous();
    bytes.append(static_cast<const char*>(words.const_data_ptr()), words.nbytes());
  }
  const std::uint64_t digest = digest_of(bytes);
  at::Tensor flags = at::empty({1, 64}, at::kBool);
  for (unsigned bit = 0; bit < 64; ++bit) flags.data_ptr<bool>()[bit] = ((digest >> bit) & 1U) != 0;
  return flags;
}

}  // namespace

bool is_recomputing(const SiteTracker& sites) {
  return torch::autograd::get_current_node() != nullptr &&
         (sites.is_in_module() || at::GradMode::is_enabled());
}

void OpGraph::Lineage::inherit(const Lineage& source) {
  lapse = std::max(lapse, source.lapse);
  choice_error = std::max(choice_error, source.choice_error);
  mask_error = std::max(mask_error, source.mask_error);
  is_from_model = is_from_model || source.is_from_model;
}

void OpGraph::begin_pass(bool is_evaluation) {
  is_in_pass_ = true;
  is_evaluation_ = is_evaluation;
  open_.begin_pass();
}

void OpGraph::end_backward() {
  lapses_ = 0;
  open_.begin_pass();
}

void OpGraph::end_step() {
  lineages_.keep_if([](Lineage& lineage) {
    lineage = {.is_from_model = lineage.is_from_model, .is_carried = true};
    return lineage.is_from_model;
  });
  ++steps_;
  lapses_ = 0;
  is_in_pass_ = is_evaluation_ = false;
}

// Values that appear in memory which no op has written come from a kernel that has no twin.
OpGraph::Lineage OpGraph::lineage_of(const at::Tensor& tensor) {
  Lineage* const known = lineages_.find(tensor);
  if (known == nullptr) return {.is_from_model = tensor.requires_grad()};
  if (std::exchange(known->is_unwritten, false) && tensor.is_floating_point()) {
    known->lapse = ++lapses_;
    known->is_from_model = true;
  }
  return *known;
}

void OpGraph::note_format(const at::Tensor& tensor, bool has_twin) {
  constexpr int of_tf32 = 10;
  int& bits = open_.step().fraction_bits;
  bits = std::min({bits, fraction_bits_of(tensor.scalar_type()), has_twin ? of_tf32 : bits});
}

// Such as torch.tensor(0.1, dtype=torch.bfloat16). Masks, and numbers such as 0.5, lose nothing.
void OpGraph::note_rounded_source(const at::Tensor& tensor) {
  constexpr std::int64_t values_looked_at = 256;
  constexpr unsigned below_four_fraction_bits = (1U << 19U) - 1;
  bool& is_known = open_.step().has_rounded_source;
  if (is_known || !tensor.is_floating_point() || tensor.element_size() >= 4 ||
      state_.contains(storage_key(tensor)) || twin_of_(tensor).defined()) {
    return;
  }
  const at::Tensor some = host_floats(tensor.reshape(-1).slice(0, 0, values_looked_at));
  is_known =
      std::ranges::any_of(std::span(some.const_data_ptr<float>(), some.numel()), [](float x) {
        return !is_masked(x) && (std::bit_cast<unsigned>(x) & below_four_fraction_bits) != 0;
      });
}

Probe OpGraph::probe_at(ProbeKind kind, const ObservedOp& op) {
  while (module_names_.size() < sites_.modules().size()) {
    module_names_.push_back(lasting_text(sites_.modules()[module_names_.size()].path));
  }
  Probe probe{.kind = kind, .site = open_.site_at(sites_.code().source)};
  probe.site.name = module_names_[sites_.module()];
  probe.site.op = lasting_text(op.name());
  probe.is_evaluation = is_evaluation_ && kind != ProbeKind::backward_op;
  return probe;
}

void OpGraph::read_arguments(const ObservedOp& op, bool is_probed, Results& results) {
  if (takes_only_shape(op)) return;
  if (Lineage* const target = fills_in(op) ? lineages_.find(results.tensors.front()) : nullptr) {
    target->is_unwritten = false;
  }
  const bool is_forward = is_probed && sites_.phase() == Phase::forward;
  const auto read = [&](const at::Tensor& tensor) {
    const bool is_read =
        !tensor.is_floating_point() || std::ranges::any_of(op.inputs(), [&](const Operand& input) {
          return input.tensor.is_same(tensor);
        });
    if (!is_read) return;
    if (is_forward && lineages_.find(tensor) == nullptr) note_rounded_source(tensor);
    Lineage source = lineage_of(tensor);
    if (is_forward && source.is_carried && sites_.is_in_module() &&
        !state_.contains(storage_key(tensor))) {
      open_.step().has_carried_values = true;
    }
    // Labels never pass through the model.
    if (is_forward && !sites_.is_in_module() && source.probe < 0 && !source.is_from_model &&
        tensor.numel() > 1 && !state_.contains(storage_key(tensor))) {
      source.probe = open_.add(probe_at(ProbeKind::input, op), tensor, twin_of_(tensor));
    }
    results.lineage.inherit(source);
    if (source.probe >= 0) results.sources.push_back(source.probe);
  };
  for (const c10::IValue& argument : op.arguments()) visit_sketchable(argument, read);
}

void OpGraph::note_twins(const ObservedOp& op, const OpCall& call, Results& results) {
  const at::Tensor& first = results.tensors.front();
  if (!first.is_floating_point()) return;
  const bool has_twin = twin_of_(first).defined();
  note_format(first, has_twin);
  const auto has_one = [&](const Operand& input) { return twin_of_(input.tensor).defined(); };
  if (op.inputs().empty() && !call.op.hasTag(at::Tag::nondeterministic_seeded)) {
    note_rounded_source(first);
  }
  if (dropout_inside(op) > 0 ||
      (!has_twin && !makes_choices(op, first) && std::ranges::any_of(op.inputs(), has_one))) {
    results.lineage.lapse = ++lapses_;
  }
}

void OpGraph::note_choices(const ObservedOp& op, const OpCall& call, Results& results) {
  Lineage& lineage = results.lineage;
  const at::Tensor& last = results.tensors.back();
  const bool is_backward = sites_.phase() == Phase::backward && !is_recomputing(sites_);
  if (is_backward) {
    lineage.mask_error = std::hypot(lineage.mask_error, error_from_masks(op, last, twin_of_));
  }
  if (!lineage.is_from_model || call.op.hasTag(at::Tag::nondeterministic_seeded) ||
      !makes_choices(op, last)) {
    return;
  }
  const double error = error_from_choices(op, call, last, twin_of_);
  if (error == 0) return;
  // The maximum of a pool hardly depends on which of two close values is taken. Its gradient does.
  if (is_backward || op.base_name().find("max_pool") != std::string_view::npos) {
    lineage.mask_error = std::hypot(lineage.mask_error, error);
    return;
  }
  lineage.choice_error = std::hypot(lineage.choice_error, error);
  lineage.lapse = ++lapses_;
  open_.step().has_swayed_choice = open_.step().has_swayed_choice || is_evaluation_;
}

void OpGraph::add_probes(const ObservedOp& op, const OpCall& call, Results& results,
                         double loss_scale) {
  const at::Tensor& first = results.tensors.front();
  const bool is_backward = sites_.phase() == Phase::backward;
  const bool is_seeded = !is_backward && call.op.hasTag(at::Tag::nondeterministic_seeded);
  if (!is_seeded && steps_ >= steps_with_single_ops) return;
  Probe probe = probe_at(is_backward ? ProbeKind::backward_op : ProbeKind::forward_op, op);
  probe.site.arguments = lasting_text(plain_arguments(op));
  const bool is_dropout = op.base_name() == "native_dropout";
  const bool is_attention = op.base_name().find("attention") != std::string_view::npos;
  if (is_seeded &&
      (is_attention ? dropout_inside(op) > 0 : is_dropout || !results.lineage.is_from_model)) {
    Probe draw = probe;
    draw.kind = ProbeKind::draw;
    const at::Tensor drawn =
        is_attention ? digest_of_seeds(results.tensors) : results.tensors.back();
    results.sources.push_back(results.lineage.probe = open_.add(draw, drawn, {}));
    if (!is_dropout && !is_attention) return;
  } else if (is_seeded && !is_attention && results.lineage.is_from_model) {
    open_.step().has_swayed_choice = true;  // A sample from the model's own distribution.
  }
  if (steps_ >= steps_with_single_ops) return;
  probe.sources = std::move(results.sources);
  const bool is_scaled = is_backward && first.is_floating_point();
  results.lineage.probe =
      open_.add(std::move(probe), first, twin_of_(first), is_scaled ? 1 / loss_scale : 1);
}

void OpGraph::note(const ObservedOp& op, const OpCall& call, double loss_scale) {
  if (op.is_view()) return;
  const auto is_differentiated = [](const Operand& input) { return input.tensor.requires_grad(); };
  if (!is_in_pass_ && at::GradMode::is_enabled() &&
      std::ranges::any_of(op.inputs(), is_differentiated)) {
    begin_pass(/*is_evaluation=*/false);
  }
  if (!is_in_pass_ && steps_ == 0) return;
  const bool is_followed =
      is_in_pass_ && sites_.phase() != Phase::update && !sites_.is_storing_gradient();
  const bool is_probed = is_followed && !is_recomputing(sites_);
  Results results{.tensors = tensors_from(op, call)};
  if (results.tensors.empty()) return;
  if (has_word(op.base_name(), "empty")) {
    if (is_followed) lineages_[results.tensors.front()] = {.is_unwritten = true};
    return;
  }
  read_arguments(op, is_probed, results);
  if (is_followed) {
    note_twins(op, call, results);
    note_choices(op, call, results);
  }
  if (only_copies(op, results.tensors.front())) {
    if (!results.sources.empty()) results.lineage.probe = results.sources.front();
  } else if (is_probed) {
    add_probes(op, call, results, loss_scale);
  }
  has_ops_after_model_ =
      has_ops_after_model_ || (results.lineage.is_from_model && !sites_.is_in_module() &&
                               !only_copies(op, results.tensors.front()));
  results.lineage.is_from_model = results.lineage.is_from_model || sites_.is_in_module();
  for (const at::Tensor& result : results.tensors) {
    if (!is_followed && !results.lineage.is_from_model) {
      lineages_.erase(result);
      continue;
    }
    Lineage& lineage = lineages_[result];
    const Lineage earlier = std::exchange(lineage, results.lineage);
    if (result.nbytes() < result.storage().nbytes()) lineage.inherit(earlier);
  }
}

void OpGraph::add_input(ProbeSite site, const at::Tensor& tensor) {
  if (!can_sketch(tensor)) return;
  const Lineage* const known = lineages_.find(tensor);
  if (known != nullptr && known->is_from_model) return;
  const Probe probe{.kind = ProbeKind::input,
                    .site = site,
                    .is_evaluation = is_evaluation_,
                    .is_outermost = true};
  lineages_[tensor] = {.probe = open_.add(probe, tensor, twin_of_(tensor))};
}

void OpGraph::add_result(Probe probe, const at::Tensor& tensor, double factor) {
  if (!can_sketch(tensor)) return;
  const Lineage lineage = lineage_of(tensor);
  const at::Tensor twin = twin_of_(tensor);
  note_format(tensor, twin.defined());
  if (lineage.probe >= 0) probe.sources = {lineage.probe};
  probe.lapses = lineage.lapse;
  TracedStep& step = open_.step();
  if (probe.kind == ProbeKind::gradient) {
    probe.mask_error = lineage.mask_error;
    step.mask_error = std::max(step.mask_error, lineage.mask_error);
  }
  step.choice_error = std::max(step.choice_error, lineage.choice_error);
  step.has_swayed_choice = step.has_swayed_choice || lineage.choice_error > 0;
  open_.add(std::move(probe), tensor, twin, factor);
}

}  // namespace amp_regress
