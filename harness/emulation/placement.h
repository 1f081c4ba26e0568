// The one record of where a tensor would be in a real run. All of them are in the CPU's memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>

#include "harness/dispatch/op_call.h"

namespace amp_regress {

/// A call runs at the greatest place among its operands, and leaves its new tensors there.
enum class Place : std::uint8_t {
  pinned,  ///< On the host, in page-locked memory.
  host,
  unnamed,         ///< Nobody has named a device for it. `Placement::unnamed_is_host` decides.
  with_parameter,  ///< Likewise, but a model that was never moved has computed it.
  gpu
};

/// It goes by storage, which views and parameters share. It holds on all threads, and outlasts an
/// emulation as the tensor does.
Place place_of(const at::Tensor& tensor);
void set_place(const at::Tensor& tensor, Place place);
Place place_of(const c10::Storage& storage);
void set_place(const c10::Storage& storage, Place place);

/// Whether tensors there compute as the GPU's on this thread.
bool is_on_gpu(Place place);

/// Without a device, a module's first weights and `torch.randn(3)` come from the CPU's generator.
inline bool draws_on_gpu(Place place) { return place > Place::unnamed; }

/// A thread's state.
struct Placement {
  bool unnamed_is_host = false;
  /// A region of CUDA's autocast is nearer than any that switches the CPU's on.
  bool is_in_cuda_autocast = false;
  Place call = Place::unnamed;  ///< Where the innermost call runs.
  bool call_decides = false;    ///< The ops inside it run there, wherever their operands are.

  static Placement& current();
};

/// The tensors that a call takes.
class Operands {
 public:
  Operands() = default;
  explicit Operands(const OpCall& call);

  void add(const at::Tensor& tensor);
  [[nodiscard]] std::size_t count() const { return memory_.size(); }

  /// Where an op on them runs.
  [[nodiscard]] Place place_of_op() const;
  /// Empty without operands.
  [[nodiscard]] std::optional<Place> greatest() const { return greatest_; }
  [[nodiscard]] bool need_gradients() const { return need_gradients_; }
  [[nodiscard]] bool have_16_bits() const { return have_16_bits_; }

  /// Puts a result at `place`, unless it has one already or shares an operand's memory.
  void place_result(const at::Tensor& result, Place place) const;

 private:
  c10::SmallVector<const c10::StorageImpl*, 8> memory_;
  std::optional<Place> greatest_;
  bool need_gradients_ = false;
  bool have_16_bits_ = false;
};

/// While one lives, it is the thread's innermost call.
class CallAt {
 public:
  CallAt(Place place, bool decides);
  ~CallAt();
  CallAt(const CallAt&) = delete;
  CallAt& operator=(const CallAt&) = delete;

 private:
  Place outer_;
  bool outer_decides_;
};

/// Runs the op by one of the two kernels, as its place says, and leaves its new tensors there.
void run_placed(const OpCall& call, void (*on_gpu)(const OpCall&), void (*on_host)(const OpCall&));

/// Whether a matrix product, or arithmetic with a weight or in 16 bits, has run on this process's
/// emulated GPU.
bool has_computed_on_gpu();
void note_computing_on_gpu();

}  // namespace amp_regress
