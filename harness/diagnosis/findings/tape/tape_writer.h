#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "harness/diagnosis/findings/tape/readings.h"
#include "harness/diagnosis/findings/tape/tape.h"
#include "harness/diagnosis/observed/observed_op.h"
#include "harness/diagnosis/observed/site_tracker.h"

namespace amp_regress {

/// Puts ops on a tape. It keeps no tensor alive, and looks at no value.
class TapeWriter {
 public:
  TapeWriter(const SiteTracker& sites, Readings& readings) : sites_(sites), readings_(readings) {}

  /// For an op that has run.
  void write(const ObservedOp& op, const OpCall& call);

  /// The ops so far, linked. Its samples are good once the readings have been read.
  const Tape& tape();

  void clear();

  /// Whether any step has been too long for a tape.
  [[nodiscard]] bool has_left_out_ops() const { return has_left_out_ops_; }

 private:
  using WeakMemory = c10::weak_intrusive_ptr<c10::StorageImpl>;
  struct Memory {
    WeakMemory memory;  ///< Keeps its address from being reused.
    int value = nowhere;
  };
  struct CastOfParameter {
    WeakMemory memory;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;
    std::int64_t version = 0;
  };
  struct OpKind {
    std::string_view name;
    Role role = Role::other;
    bool has_lists = false;  ///< Each place in its lists is an op of its own.
  };
  /// The tensors behind one entry of the tape.
  struct Tensors {
    std::vector<at::Tensor> inputs;  ///< As they were before the op; undefined if that is lost.
    std::vector<at::Tensor> results;
  };

  const OpKind& kind_of(const c10::FunctionSchema& schema);
  [[nodiscard]] bool has_room_for(const ObservedOp& op, Role role) const;
  void write_entry(const ObservedOp& op, const OpCall& call, std::optional<std::size_t> place,
                   std::optional<Site>& site);
  void add_input(const ObservedOp& op, const c10::Argument& argument, const c10::IValue& value,
                 TapeOp& entry, Tensors& tensors);
  void take_samples(const ObservedOp& op, TapeOp& entry, const Tensors& tensors);
  void sample_elementwise(TapeOp& entry, const Tensors& tensors);
  void sample_stored(const TapeOp& entry, const Tensors& tensors);
  void sample_again_in_fp32(const ObservedOp& op, TapeOp& entry, const Tensors& tensors);
  void sample(TapeOperand& operand, const at::Tensor& tensor);
  int value_in(const at::Tensor& tensor);
  int new_value_in(const at::Tensor& tensor);
  void note_cast(const TapeOp& entry, const Tensors& tensors);

  const SiteTracker& sites_;
  Readings& readings_;
  Tape tape_;
  bool has_16_bits_ = false;
  bool has_left_out_ops_ = false;
  std::unordered_map<const void*, Memory> memories_;
  std::optional<std::unordered_map<const void*, NamedMemory>> names_;
  std::unordered_map<const void*, CastOfParameter> casts_;  ///< These outlast a tape.
  std::unordered_map<const c10::FunctionSchema*, OpKind> kinds_;
};

}  // namespace amp_regress
