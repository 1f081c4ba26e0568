#pragma once

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

namespace amp_regress::internal {

/// The bytes that this thread's `Scratch` buffers hold.
inline std::size_t& scratch_bytes() {
  thread_local std::size_t bytes = 0;
  return bytes;
}

/// Working memory, aligned for vectors. As a `thread_local`, it spares small products the cost of
/// an allocation.
template <typename T>
class Scratch {
 public:
  /// At least `count` elements. Growing forgets the contents.
  T* reserve(std::int64_t count) {
    const auto wanted = static_cast<std::size_t>(std::max<std::int64_t>(count, 1));
    if (wanted > capacity_) {
      auto grown = hwy::AllocateAligned<T>(wanted);
      if (!grown) throw std::bad_alloc();
      std::fill_n(grown.get(), wanted, T{});
      data_ = std::move(grown);
      scratch_bytes() += (wanted - capacity_) * sizeof(T);
      capacity_ = wanted;
    }
    return data_.get();
  }

 private:
  hwy::AlignedFreeUniquePtr<T[]> data_;
  std::size_t capacity_ = 0;
};

}  // namespace amp_regress::internal
