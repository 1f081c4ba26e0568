#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "harness/diagnosis/observed/allow_list.h"
#include "harness/diagnosis/observed/by_memory.h"
#include "harness/diagnosis/observed/observed_op.h"
#include "harness/diagnosis/observed/scaler_tracker.h"
#include "harness/diagnosis/observed/site_tracker.h"

namespace amp_regress {

/// Follows each non-finite value from the op that made it to where it ends up.
///
/// Correct code makes such values too: masks, a logarithm of 0 that `where` discards, a division
/// inside a backward formula that masks it again. So apart from a forward overflow, one is a fault
/// only once it reaches the loss, a parameter's gradient or the state.
class FaultFinder {
 public:
  FaultFinder(const SiteTracker& sites, const ScalerTracker& scaler, const AllowList& allow)
      : sites_(sites), scaler_(scaler), allow_(allow) {}

  void note(const ObservedOp& op);

  /// For a provisional op of a kernel: its outputs carry what its inputs did, and nothing is
  /// judged. Returns whether any is non-finite.
  bool pass_on(const ObservedOp& op);

  /// Call ahead of the scaler's own end_step.
  void end_step();

  [[nodiscard]] std::optional<Fault> first_fault() const;

  /// The first that the allow list set aside.
  [[nodiscard]] const std::optional<Fault>& first_allowed() const { return first_allowed_; }

  /// The latest overflow that the scaler skipped.
  [[nodiscard]] const std::optional<Fault>& skipped_overflow() const { return skipped_overflow_; }

 private:
  struct Origin {
    Fault fault;
    std::int64_t number = 0;    ///< In order of birth.
    bool is_mask = false;       ///< Infinite on purpose, and harmless so far.
    bool reached_loss = false;  ///< Or another single number, which was not discarded since.
    bool is_differentiable = false;
    bool was_skipped = false;
    bool follows_scaler = false;  ///< Made after its update, as in an EMA or in validation.
    bool is_allowed = false;
    bool is_received = false;  ///< From another rank, whose own watch knows more.

    /// Whether a lower loss scale might have avoided it.
    [[nodiscard]] bool is_excusable() const;
  };
  using OriginPointer = std::shared_ptr<Origin>;

  struct Carrier {
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;
    OriginPointer origin;
    bool awaits_copy = false;  ///< Waiting for a collective may copy its result in once more.
  };

  struct Suspects {
    OriginPointer excusable;
    OriginPointer other;

    void add(const OriginPointer& origin);
  };

  OriginPointer new_origin(Fault fault, bool is_mask, bool is_received = false);
  OriginPointer received_origin(const ObservedOp& op, const Operand& output);
  [[nodiscard]] bool repeats_collective(const ObservedOp& op) const;
  [[nodiscard]] OriginPointer carried_by(const Operand& input) const;
  [[nodiscard]] OriginPointer carried_by_inputs(const ObservedOp& op) const;
  OriginPointer origin_of(const ObservedOp& op, const Operand& output, OriginPointer inherited);
  /// `op` read the origin's values; `ends_here` if all of its own are finite.
  void note_use(const ObservedOp& op, const OriginPointer& origin, bool ends_here);
  void carry(const ObservedOp& op, const Operand& output, const OriginPointer& origin);
  void follow(const ObservedOp& op, const Operand& output, const OriginPointer& origin);
  [[nodiscard]] bool may_initialise(const ObservedOp& op) const;
  void follow_clamped(const ObservedOp& op);
  [[nodiscard]] Suspects suspects() const;

  const SiteTracker& sites_;
  const ScalerTracker& scaler_;
  const AllowList& allow_;
  std::int64_t origins_ = 0;
  std::unordered_map<const void*, Carrier> carriers_;
  std::size_t sweep_at_ = 0;
  ByMemory<OriginPointer> clamped_;    ///< Before training: a clamp has hidden an infinity there.
  Suspects suspects_;                  ///< The earliest of this step that did harm.
  std::vector<OriginPointer> losses_;  ///< Those of this step that reached a single number.
  bool saw_backward_ = false;
  bool has_trained_ = false;
  std::optional<Fault> first_fault_;
  std::optional<Fault> first_allowed_;
  std::optional<Fault> skipped_overflow_;
};

}  // namespace amp_regress
