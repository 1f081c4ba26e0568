#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "harness/diagnosis/observed/fault.h"
#include "harness/diagnosis/observed/observed_op.h"
#include "harness/training/state.h"

namespace amp_regress {

/// A module that has been called, and the multiply-adds of its own code.
struct ModuleWork {
  std::string path;
  double multiply_adds = 0;
  double in_low_precision = 0;  ///< Those of them in fp16 or bf16.
  double in_fp8 = 0;
};

/// "@vae.conv2" is the module conv2 of a model named vae, which a loop calls beside its own.
inline bool is_in_other_model(const std::string& path) { return path.starts_with('@'); }

/// A parameter, a buffer or optimiser state.
struct NamedMemory {
  std::string module;
  bool is_trained = false;
  bool is_buffer = false;
};

/// What a SiteTracker knew when an op ran.
struct Moment {
  Phase phase = Phase::forward;
  std::size_t module = 0;
  at::Tensor parameter_getting_gradient;
  CallSite code;
  std::string node;
  bool in_grad_mode = false;
};

/// Knows the step, the phase and the module of the op that is running.
class SiteTracker {
 public:
  /// With `names_models`, every path begins with the name of its model.
  explicit SiteTracker(bool names_models = false, std::optional<int> rank = {})
      : names_models_(names_models), rank_(rank) {}

  void enter_module(const std::string& path);
  void leave_module();
  void name_tensors(const State& state);
  void begin_step(int step);
  void set_rank(int rank) { rank_ = rank; }

  /// Call for each op, ahead of the queries below.
  void note(const ObservedOp& op);

  [[nodiscard]] Moment moment() const;
  /// The queries answer for an earlier moment of this step, until it is called with null.
  void recall(const Moment* moment) { recalled_ = moment; }

  [[nodiscard]] int step() const { return step_; }
  [[nodiscard]] Phase phase() const { return recalled_ != nullptr ? recalled_->phase : phase_; }
  /// A place in `modules`. An update's module is only in its `site`.
  [[nodiscard]] std::size_t module() const;
  /// Whether backward is handing a gradient to its parameter.
  [[nodiscard]] bool is_storing_gradient() const;

  /// That parameter; else undefined.
  [[nodiscard]] at::Tensor parameter_getting_gradient() const;
  [[nodiscard]] bool is_in_module() const { return !running_.empty(); }

  /// The user's line; for a backward op of PyTorch's own, that of its forward op. It takes a few
  /// microseconds.
  [[nodiscard]] CallSite code() const;

  /// For something that no op did.
  [[nodiscard]] Site site_of(const std::string& path, Phase phase) const;

  /// "fp16" or "bf16": the dtype of the first matrix product in 16 bits; else empty.
  [[nodiscard]] std::string_view narrow_dtype() const { return narrow_dtype_; }

  /// `output` says which parameter an update concerns.
  [[nodiscard]] Site site(const ObservedOp& op, const Operand* output = nullptr) const;

  /// The same without the search for that parameter, which takes as long as there are many.
  [[nodiscard]] Site site_without_owner(const ObservedOp& op) const;

  /// By `storage_key`.
  [[nodiscard]] std::unordered_map<const void*, NamedMemory> named_memory() const;

  /// The name of the state that shares this tensor's memory; empty if none does.
  [[nodiscard]] std::string name_of(const at::Tensor& tensor) const;

  /// Whether a trained weight has been written or replaced since the latest backward pass, even
  /// with the values that it had.
  [[nodiscard]] bool has_updated_weights() const;

  /// In order of first call. The first stands for all code outside them.
  [[nodiscard]] const std::vector<ModuleWork>& modules() const { return modules_; }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void note_running_module();
  void note_code();
  void note_update(const ObservedOp& op);
  [[nodiscard]] std::unordered_set<const void*> trained_memory() const;
  [[nodiscard]] Site site_in(const std::string& path, const ObservedOp& op) const;
  [[nodiscard]] std::string owner_of(const at::Tensor& tensor) const;

  bool names_models_;
  std::optional<int> rank_;
  std::string_view narrow_dtype_;
  const Moment* recalled_ = nullptr;
  int step_ = 0;
  Phase phase_ = Phase::forward;
  std::vector<ModuleWork> modules_{1};
  std::unordered_map<std::string, std::size_t> module_numbers_{{"", 0}};
  std::vector<std::size_t> running_;
  /// From which autograd sequence number on each module was the one running.
  std::deque<std::pair<std::uint64_t, std::size_t>> history_;
  /// The code that made the autograd nodes ahead of each sequence number.
  std::deque<std::pair<std::uint64_t, CallSite>> code_history_;
  std::vector<std::pair<std::string, WeakTensor>> names_;
  std::optional<std::unordered_set<const void*>> trained_at_update_;
  bool has_written_weights_ = false;
};

/// "a.b" for "model.a.b.weight", or for "optimizer.a.b.weight.exp_avg".
std::string module_of_state(const std::string& name);

}  // namespace amp_regress
