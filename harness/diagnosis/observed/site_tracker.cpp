#include "harness/diagnosis/observed/site_tracker.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <iterator>
#include <typeinfo>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/kernel_body.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// Module calls and returns to remember where no step is ever begun, and as many ops: 18 MB, and far
// more than lie between a forward pass and its backward pass.
constexpr std::size_t history_limit = 1 << 18;

const torch::autograd::AccumulateGrad* storing_node() {
  return dynamic_cast<const torch::autograd::AccumulateGrad*>(
      torch::autograd::get_current_node().get());
}

// A custom C++ function Name is shown as NameBackward, as one in Python is.
std::string running_node_name() {
  std::string name = torch::autograd::get_current_node()->name();
  if (!name.starts_with("torch::autograd::CppNode<")) return name;
  const std::size_t open = name.find('<');
  const std::size_t end = name.find_first_of("<>", open + 1);
  const std::size_t start = name.find_last_of(":<", end - 1) + 1;
  return name.substr(start, end - start) + "Backward";
}

bool runs_custom_backward() {
  const auto node = torch::autograd::get_current_node();
  const torch::autograd::Node& running = *node;
  return std::string_view(typeid(running).name()).find("PyNode") != std::string_view::npos &&
         source_reader().is_inside_backward();
}

bool shares_memory(const at::Tensor& a, const at::Tensor& b) {
  return is_watchable(a) && a.const_data_ptr() == b.const_data_ptr();
}

}  // namespace

std::string module_of_state(const std::string& name) {
  std::size_t end = name.rfind('.');
  if (name.starts_with("optimizer.")) end = name.rfind('.', end - 1);
  const std::size_t start = name.find('.');
  return end == std::string::npos || end <= start ? "" : name.substr(start + 1, end - start - 1);
}

void SiteTracker::enter_module(const std::string& path) {
  const auto [entry, is_new] = module_numbers_.try_emplace(path, modules_.size());
  if (is_new) modules_.push_back({.path = path});
  running_.push_back(entry->second);
  note_running_module();
}

void SiteTracker::leave_module() {
  if (!running_.empty()) running_.pop_back();
  note_running_module();
}

void SiteTracker::note_running_module() {
  const std::uint64_t next = at::sequence_number::peek();
  if (!history_.empty() && history_.back().first == next) history_.pop_back();
  if (history_.size() == history_limit) history_.pop_front();
  history_.emplace_back(next, running_.empty() ? 0 : running_.back());
}

// Autograd makes an op's node just ahead of the op.
void SiteTracker::note_code() {
  const std::uint64_t next = at::sequence_number::peek();
  if (!code_history_.empty() && code_history_.back().first >= next) return;
  if (code_history_.size() == history_limit) code_history_.pop_front();
  code_history_.emplace_back(next, source_reader().current());
}

Moment SiteTracker::moment() const {
  return {.phase = phase_,
          .module = module(),
          .parameter_getting_gradient = parameter_getting_gradient(),
          .code = code(),
          .node = phase_ == Phase::backward ? running_node_name() : "",
          .in_grad_mode = at::GradMode::is_enabled()};
}

CallSite SiteTracker::code() const {
  if (recalled_ != nullptr) return recalled_->code;
  if (phase_ == Phase::backward && !is_storing_gradient()) {
    const std::uint64_t number = torch::autograd::get_current_node()->sequence_nr();
    const auto maker = std::ranges::upper_bound(code_history_, number, {},
                                                [](const auto& entry) { return entry.first; });
    if (maker != code_history_.end() && !maker->second.source.file.empty()) {
      const CallSite& forward = maker->second;
      if (!KernelBody::current().is_running && !runs_custom_backward()) return forward;
      // These have lines of their own.
      return {source_reader().current().source,
              forward.caller.file.empty() ? forward.source : forward.caller};
    }
  }
  return source_reader().current();
}

void SiteTracker::name_tensors(const State& state) {
  names_.clear();
  for (const auto& [name, tensor] : state) {
    if (is_watchable(tensor)) names_.emplace_back(name, WeakTensor(tensor.getIntrusivePtr()));
  }
}

void SiteTracker::begin_step(int step) {
  step_ = step;
  phase_ = Phase::forward;
  history_.clear();
  // Nodes from before this step have no known line.
  code_history_ = {{at::sequence_number::peek(), {}}};
  note_running_module();
}

void SiteTracker::note(const ObservedOp& op) {
  const auto is_differentiated = [](const Operand& input) { return input.tensor.requires_grad(); };
  if (!running_.empty()) {
    phase_ = Phase::forward;  // Also while backward replays a checkpointed block.
  } else if (torch::autograd::get_current_node() != nullptr) {
    phase_ = Phase::backward;
    trained_at_update_.reset();
    has_written_weights_ = false;
  } else if (phase_ != Phase::forward) {
    const bool builds_graph = !op.is_view() && !op.only_inspects() && at::GradMode::is_enabled() &&
                              std::ranges::any_of(op.inputs(), is_differentiated);
    phase_ = builds_graph ? Phase::forward : Phase::update;
  }
  if (phase_ == Phase::forward) note_code();
  if (phase_ == Phase::update) note_update(op);
  const double work = phase_ == Phase::forward ? op.multiply_adds() : 0;
  if (work == 0) return;
  modules_[module()].multiply_adds += work;
  const at::ScalarType dtype = op.inputs()[1].tensor.scalar_type();
  if (is_fp8(dtype)) modules_[module()].in_fp8 += work;
  if (!is_low_precision(dtype)) return;
  modules_[module()].in_low_precision += work;
  if (narrow_dtype_.empty()) narrow_dtype_ = dtype_name(dtype);
}

std::unordered_set<const void*> SiteTracker::trained_memory() const {
  std::unordered_set<const void*> memory;
  for (const auto& [name, weak] : names_) {
    const at::Tensor named(weak.lock());
    if (is_watchable(named) && named.requires_grad()) memory.insert(storage_key(named));
  }
  return memory;
}

void SiteTracker::note_update(const ObservedOp& op) {
  if (!trained_at_update_) trained_at_update_ = trained_memory();
  for (const Operand& output : op.outputs()) {
    has_written_weights_ |= trained_at_update_->contains(storage_key(output.tensor));
  }
}

bool SiteTracker::has_updated_weights() const {
  return has_written_weights_ || (trained_at_update_ && trained_at_update_ != trained_memory());
}

std::size_t SiteTracker::module() const {
  if (recalled_ != nullptr) return recalled_->module;
  if (!running_.empty()) return running_.back();
  const auto node = torch::autograd::get_current_node();
  if (node == nullptr || is_storing_gradient()) return 0;
  const auto later = std::ranges::upper_bound(history_, node->sequence_nr(), {},
                                              [](const auto& entry) { return entry.first; });
  return later == history_.begin() ? 0 : std::prev(later)->second;
}

bool SiteTracker::is_storing_gradient() const {
  if (recalled_ != nullptr) return recalled_->parameter_getting_gradient.defined();
  return phase_ == Phase::backward && storing_node() != nullptr;
}

at::Tensor SiteTracker::parameter_getting_gradient() const {
  if (recalled_ != nullptr) return recalled_->parameter_getting_gradient;
  return is_storing_gradient() ? storing_node()->variable : at::Tensor();
}

Site SiteTracker::site_of(const std::string& path, Phase phase) const {
  Site site{.step = step_, .phase = phase, .module = path, .rank = rank_};
  if (names_models_ || is_in_other_model(path)) {
    const std::size_t dot = path.find('.');
    site.model = path.substr(0, dot).substr(is_in_other_model(path) ? 1 : 0);
    site.module = dot == std::string::npos ? "" : path.substr(dot + 1);
  }
  return site;
}

Site SiteTracker::site(const ObservedOp& op, const Operand* output) const {
  std::string path = modules_[module()].path;
  if (is_storing_gradient()) path = owner_of(parameter_getting_gradient());
  if (phase() == Phase::update) {
    if (output != nullptr) path = owner_of(output->tensor);
    for (const Operand& input : op.inputs()) {
      if (path.empty()) path = owner_of(input.tensor);
    }
  }
  return site_in(path, op);
}

Site SiteTracker::site_without_owner(const ObservedOp& op) const {
  return site_in(modules_[module()].path, op);
}

Site SiteTracker::site_in(const std::string& path, const ObservedOp& op) const {
  Site site = site_of(path, phase());
  site.op = op.name();
  site.code = code();
  if (phase() == Phase::backward) {
    site.node = recalled_ != nullptr ? recalled_->node : running_node_name();
  }
  return site;
}

std::unordered_map<const void*, NamedMemory> SiteTracker::named_memory() const {
  std::unordered_map<const void*, NamedMemory> memory;
  for (const auto& [name, weak] : names_) {
    const at::Tensor named(weak.lock());
    if (!is_watchable(named)) continue;
    // A frozen parameter was trainable once, and autograd still has a record of it.
    const bool is_buffer = named.unsafeGetTensorImpl()->autograd_meta() == nullptr;
    memory.try_emplace(storage_key(named), module_of_state(name), named.requires_grad(), is_buffer);
  }
  return memory;
}

std::string SiteTracker::name_of(const at::Tensor& tensor) const {
  for (const auto& [name, weak] : names_) {
    const at::Tensor named(weak.lock());
    if (shares_memory(named, tensor)) return name;
  }
  return "";
}

std::string SiteTracker::owner_of(const at::Tensor& tensor) const {
  for (const auto& [name, weak] : names_) {
    const at::Tensor named(weak.lock());
    if (shares_memory(named, tensor) ||
        (named.defined() && named.is_leaf() && shares_memory(named.grad(), tensor))) {
      return module_of_state(name);
    }
  }
  return "";
}

}  // namespace amp_regress
