#pragma once

#include <unordered_set>

#include "harness/diagnosis/observed/by_memory.h"
#include "harness/diagnosis/observed/site_tracker.h"
#include "harness/tracing/decisions.h"
#include "harness/tracing/open_step.h"

namespace amp_regress {

/// Gives each op of a step a probe, and follows what each tensor was computed from.
class OpGraph {
 public:
  OpGraph(const SiteTracker& sites, TwinOf twin_of, OpenStep& open)
      : sites_(sites), twin_of_(std::move(twin_of)), open_(open) {}

  /// Ops ahead of a step's first forward pass only prepare it, and get no probes.
  void begin_pass(bool is_evaluation);
  void end_backward();
  void end_step();
  /// Their values are in the trace as weights or buffers.
  void name_state(std::unordered_set<const void*> storages) { state_ = std::move(storages); }

  void note(const ObservedOp& op, const OpCall& call, double loss_scale);
  /// An argument of an outermost module, unless a module has computed it.
  void add_input(ProbeSite site, const at::Tensor& tensor);
  /// An output, a loss or a gradient.
  void add_result(Probe probe, const at::Tensor& tensor, double factor = 1);

  [[nodiscard]] bool is_evaluating() const { return is_evaluation_; }
  [[nodiscard]] bool has_ops_after_model() const { return has_ops_after_model_; }

 private:
  /// What lies behind the values in a storage.
  struct Lineage {
    int probe = -1;
    int lapse = 0;
    double choice_error = 0;
    double mask_error = 0;
    bool is_from_model = false;
    bool is_carried = false;    ///< From an earlier step.
    bool is_unwritten = false;  ///< By any op that was seen. A custom kernel may have filled it.

    void inherit(const Lineage& source);
  };
  struct Results {
    std::vector<at::Tensor> tensors;
    Lineage lineage;
    std::vector<int> sources;
  };

  Lineage lineage_of(const at::Tensor& tensor);
  void read_arguments(const ObservedOp& op, bool is_probed, Results& results);
  void note_twins(const ObservedOp& op, const OpCall& call, Results& results);
  void note_choices(const ObservedOp& op, const OpCall& call, Results& results);
  void add_probes(const ObservedOp& op, const OpCall& call, Results& results, double loss_scale);
  void note_rounded_source(const at::Tensor& tensor);
  void note_format(const at::Tensor& tensor, bool has_twin);
  Probe probe_at(ProbeKind kind, const ObservedOp& op);

  const SiteTracker& sites_;
  TwinOf twin_of_;
  OpenStep& open_;
  ByMemory<Lineage> lineages_;
  std::unordered_set<const void*> state_;
  std::vector<std::string_view> module_names_;
  int steps_ = 0;
  int lapses_ = 0;
  bool has_ops_after_model_ = false;
  bool is_in_pass_ = false;
  bool is_evaluation_ = false;
};

/// Whether backward is running a checkpointed block's forward pass again.
bool is_recomputing(const SiteTracker& sites);

}  // namespace amp_regress
