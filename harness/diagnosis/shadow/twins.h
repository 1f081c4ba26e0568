// The values that each tensor would have had without rounding.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstddef>
#include <memory>
#include <unordered_set>

#include "harness/diagnosis/observed/by_memory.h"
#include "harness/diagnosis/shadow/blame.h"

namespace amp_regress {

/// A tensor has up to this many other versions. Version 0 is its twin, for which every op is exact.
/// In each of the others, only one suspect's ops are exact, and all others make the errors that
/// they made in the real run. An undefined version equals the real tensor.
inline constexpr std::size_t version_count = 3;
using Versions = std::array<at::Tensor, version_count>;

/// All versions of one storage. Each is laid out as that is, element for element, so a view of the
/// real tensor gives the same view of them.
struct Twin {
  Versions flat;  ///< Storages may share these, until one of them is written.
  at::ScalarType element = at::kFloat;
  std::size_t real_bytes = 0;
  /// Filled in once the op's measurements have been read.
  std::shared_ptr<const Blame> blame;
  int place = 0;                 ///< Of the op that wrote it last.
  bool follows_product = false;  ///< Of matrices, as a network's values do.
  /// No matrix product and no write in place lies behind it, as with a table or a cast of a buffer.
  bool is_constant = false;
  bool rounds_to_fp16 = false;  ///< Such a rounding lies behind it.
  bool casts_parameter = false;
  bool is_new_gradient = false;  ///< A backward pass has made it, and it is yet to be measured.
  bool is_from_setup = false;    ///< It was made ahead of the first forward pass.
  /// For a frozen tensor that this step has written: its values from before.
  at::Tensor at_first;
};

/// Dense, and of a floating-point type or complex64.
bool can_have_twin(const at::Tensor& tensor);

/// In fp32, unless it is wider already.
at::Tensor widened(const at::Tensor& tensor);

at::Tensor whole_storage_of(const at::Tensor& tensor);
bool covers_storage(const at::Tensor& tensor);

class Twins {
 public:
  [[nodiscard]] bool empty() const { return twins_.empty(); }

  /// Null also where `real` reads its memory as another type.
  Twin* find(const at::Tensor& real);

  /// Undefined where `real` has no such version.
  at::Tensor version_of(const at::Tensor& real, std::size_t version);

  /// For a tensor that an op has just written. `values` may be taken over, and where they share a
  /// real tensor's memory, `note_loan` has to be told.
  Twin& store(const at::Tensor& real, const Versions& values);

  /// Its versions are its real values from now on.
  void forget(const at::Tensor& real);

  /// A weight is the twin of its cast, at no cost in memory, until it is written.
  void note_loan(const at::Tensor& weight) { lenders_.insert(storage_key(weight)); }
  void note_write(const at::Tensor& real);

  void keep_if(auto keeps) { twins_.keep_if(keeps); }

 private:
  void make_room(std::size_t bytes);

  ByMemory<Twin> twins_;
  std::unordered_set<const void*> lenders_;
  std::size_t bytes_until_sweep_ = 0;
};

}  // namespace amp_regress
