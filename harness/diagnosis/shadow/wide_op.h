#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <vector>

#include "harness/diagnosis/observed/observed_op.h"
#include "harness/diagnosis/shadow/op_traits.h"

namespace amp_regress {

/// The axis and the end that a ranking takes its picks from.
struct Ranking {
  std::optional<std::int64_t> axis;  ///< Empty for all values at once.
  bool takes_largest = true;
};

/// One op, ready to be run again in fp32 on any version of its inputs. Such a run writes nothing
/// but fresh memory, and draws no random number.
class WideOp {
 public:
  /// Ahead of the op.
  WideOp(const ObservedOp& op, const OpCall& call);

  /// Copies what the op is about to overwrite.
  void keep_inputs();
  [[nodiscard]] bool has_its_inputs() const { return written_ == 0 || has_kept_inputs_; }

  /// Once it has run.
  void finish(const OpCall& call);

  [[nodiscard]] const OpTraits& traits() const { return traits_; }
  /// The floating-point tensors whose values it uses.
  [[nodiscard]] const std::vector<at::Tensor>& inputs() const { return inputs_; }
  /// Of any type: those that it writes in place, and then the others that it returns.
  [[nodiscard]] const std::vector<at::Tensor>& results() const { return results_; }
  [[nodiscard]] std::size_t written() const { return written_; }
  /// What an input held ahead of the op, in fp32.
  [[nodiscard]] at::Tensor real_input(const at::Tensor& input);

  /// The format that it rounds to, if that is coarser than fp32. Ahead of the op, it only knows of
  /// what is written in place.
  [[nodiscard]] std::optional<Format> rounding() const;
  [[nodiscard]] bool is_cast() const {
    return traits_.treatment == Treatment::cast && inputs_.size() == 1;
  }
  [[nodiscard]] bool is_cast_to_new_tensor() const { return is_cast() && written_ == 0; }
  /// Whether its eps or lower bound is `torch.finfo(torch.bfloat16).eps`. `run` takes fp32's.
  [[nodiscard]] bool takes_eps_of_bf16() const;
  [[nodiscard]] bool builds_graph() const;
  /// A copy to the host leaves the computation, and its twin would have to wait for the GPU.
  [[nodiscard]] bool leaves_gpu() const;

  /// Whether `run` leaves out the dropout inside it, whose mask cannot be had.
  [[nodiscard]] bool hides_dropout() const;
  [[nodiscard]] Ranking ranking() const;

  /// `version_of` gives an input's stand-in, or an undefined tensor for its real values. The
  /// results are in the order of `results`, and may be fewer or undefined. Those of a cast may be
  /// its input.
  std::vector<at::Tensor> run(const std::function<at::Tensor(const at::Tensor&)>& version_of);

 private:
  [[nodiscard]] const c10::IValue& argument(std::string_view name) const;
  [[nodiscard]] bool reads(std::size_t index) const;
  [[nodiscard]] bool is_eps_of_bf16(std::size_t index) const;
  [[nodiscard]] bool uses_tf32() const;
  [[nodiscard]] bool multiplies_by_large_weight() const;
  [[nodiscard]] bool has_default_dtype() const;
  [[nodiscard]] torch::jit::Stack wide_arguments(
      const std::function<at::Tensor(const at::Tensor&)>& value_of) const;
  [[nodiscard]] std::vector<at::Tensor> call_on(torch::jit::Stack stack) const;
  [[nodiscard]] std::vector<at::Tensor> scaled_product_of(const torch::jit::Stack& stack) const;
  [[nodiscard]] at::Tensor plain_product_of(const torch::jit::Stack& stack) const;
  [[nodiscard]] at::Tensor picks_from(const at::Tensor& values) const;

  c10::OperatorHandle handle_;
  const ObservedOp& op_;
  const OpTraits& traits_;
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> wide_inputs_;  ///< Beside `inputs_`, once they have been asked for.
  std::vector<at::Tensor> results_;
  std::size_t written_ = 0;
  bool has_kept_inputs_ = false;
};

/// Calls `visit` for each tensor of an argument or a result, undefined ones included.
void visit_each_tensor(const c10::IValue& value,
                       const std::function<void(const at::Tensor&)>& visit);

}  // namespace amp_regress
