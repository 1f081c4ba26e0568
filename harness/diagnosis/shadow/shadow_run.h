// The state of a Shadow, and how it treats each op of a run.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "harness/diagnosis/shadow/carried_state.h"
#include "harness/diagnosis/shadow/depth_profile.h"
#include "harness/diagnosis/shadow/follower.h"
#include "harness/diagnosis/shadow/new_code.h"
#include "harness/diagnosis/shadow/probes.h"
#include "harness/diagnosis/shadow/shadow.h"

namespace amp_regress {

/// In values. Tables, biases and small buffers keep the twin from before their cast. Rounding the
/// weights once is ordinary, and they are not held twice.
inline constexpr std::int64_t largest_lasting_twin = 1 << 16;
/// The same for what is computed ahead of the first forward pass, such as a filter's kernel.
inline constexpr std::int64_t largest_table = 1 << 20;

class Shadow::Run {
 public:
  Run(const SiteTracker& sites, Readings& readings)
      : sites_(sites), places_(sites), meter_(readings) {}

 private:
  friend Shadow;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void note(const ObservedOp& observed, WideOp& op, double loss_scale);
  void follow(const ObservedOp& observed, WideOp& op);
  bool takes_gradient(const WideOp& op, double loss_scale);
  void take_other_gradient(const at::Tensor& tensor, double loss_scale);
  void leave_backward_pass();
  void follow_update(const ObservedOp& observed, WideOp& op);
  void follow_frozen_write(const ObservedOp& observed, WideOp& op);
  void forget_written(const WideOp& op);
  void note_unseen_roundings(const ObservedOp& observed, const WideOp& op);
  void follow_pass(const ObservedOp& observed, WideOp& op);
  [[nodiscard]] bool is_parameter(const at::Tensor& tensor);
  [[nodiscard]] WeightUse use_of_weights(const WideOp& op);
  bool follows_load(const ObservedOp& observed, WideOp& op);
  [[nodiscard]] bool writes_loaded_state(const WideOp& op);
  [[nodiscard]] bool follows_ops() const {
    return is_on_ || (updates_to_follow_ > 0 && sites_.phase() == Phase::update);
  }
  [[nodiscard]] bool starts_error(const WideOp& op) const {
    return op.rounding() || (has_seen_bf16_ && op.takes_eps_of_bf16());
  }
  [[nodiscard]] Stage stage() const {
    return trains_ ? Stage::training : is_setting_up_ ? Stage::setting_up : Stage::inference;
  }
  const NamedMemory* name_of(const at::Tensor& tensor);
  void make_way_on(const at::Tensor& tensor);
  void give_up();
  /// Turns the shadow on from here, for code that runs for the first time.
  void wake(bool is_partial);
  void note_pass(const std::string& model);
  void note_line(const ObservedOp& op);
  void guarded(const std::string& op, const std::function<void()>& work);
  [[nodiscard]] Ledger ledger_so_far() const;

  const SiteTracker& sites_;
  CodePlaces places_;
  Ledger ledger_{places_};
  Twins twins_;
  Meter meter_;
  Follower follower_{places_, ledger_, twins_, meter_};
  Gauges gauges_{ledger_, twins_, meter_};
  Probes probes_{sites_, places_, ledger_, twins_, gauges_};
  CarriedState carried_state_;
  NewCode new_code_;
  DepthProfile depth_;
  std::optional<WideOp> running_;

  bool is_on_ = true;
  bool is_always_on_ = false;
  bool is_setting_up_ = true;  ///< Until the first forward pass.
  bool trains_ = false;
  bool includes_next_step_ = false;
  int updates_to_follow_ = 0;  ///< After a load, even in steps without a shadow.
  bool is_first_step_ = true;
  int extra_steps_ = 0;
  int wakings_ = 0;
  std::optional<Format> coarsest_;
  std::map<std::string, int> module_numbers_;
  std::map<std::string, std::int64_t> lost_;  ///< By op, the calls that lost their twins.
  bool has_seen_bf16_ = false;
  bool hid_dropout_ = false;
  bool ran_out_of_memory_ = false;

  struct Step {
    bool has_rounded = false;
    bool is_partial = false;              ///< The shadow has missed some of it.
    std::optional<int> evaluations_left;  ///< Passes without gradients, after a waking.
    std::int64_t frozen_values = 0;
    std::optional<std::unordered_map<const void*, NamedMemory>> names;
    std::vector<WeakTensor> parameters;  ///< Those that have got a gradient.
    std::size_t parameters_left = 0;     ///< Of them, at the end of the latest backward pass.
    const void* storing_for = nullptr;
    std::optional<double> gpu_bytes;
    ByMemory<bool> measured_data;
  } step_;
};

}  // namespace amp_regress
