#include "harness/emulation/tensor_memory.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <fstream>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace amp_regress {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;
constexpr std::size_t least_spare = mebibyte / 64;
constexpr std::size_t most_spare = 1024 * mebibyte;  // In all.

// Otherwise a training step spends a tenth of its time on the page faults of fresh gradients.
void ask_for_huge_pages(void* start, std::size_t bytes) {
  constexpr std::size_t huge_page = 2 * mebibyte;
  if (bytes < 2 * huge_page) return;
  std::align(huge_page, huge_page, start, bytes);
  madvise(start, bytes - (bytes % huge_page), MADV_HUGEPAGE);
}

std::size_t resident_bytes() {
  std::size_t mapped_pages = 0;
  std::size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * static_cast<std::size_t>(getpagesize());
}

// Up to a sixteenth more, so that batches of uneven length share their blocks.
std::size_t block_size_for(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 16;
  return (bytes + step - 1) / step * step;
}

void free_block(void* block) { c10::GetDefaultCPUAllocator()->raw_deallocate(block); }

// Each step asks for the sizes that the last one freed, and a fresh block has to be faulted in.
class SpareBlocks {
 public:
  // It is never destroyed, because a tensor may be freed at any time.
  static SpareBlocks& of_process() {
    static SpareBlocks* const blocks = [] {
      const auto unlock = [] { of_process().mutex_.unlock(); };
      auto* const made = new SpareBlocks;  // NOLINT(cppcoreguidelines-owning-memory)
      pthread_atfork([] { of_process().mutex_.lock(); }, unlock, unlock);
      return made;
    }();
    return *blocks;
  }

  /// Null if there is none of this size.
  void* take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto found = spare_.find(bytes);
    if (found == spare_.end() || found->second.empty()) return nullptr;
    void* const block = found->second.back();
    found->second.pop_back();
    spare_bytes_ -= bytes;
    return block;
  }

  void note_size(void* block, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    sizes_[block] = bytes;
  }

  void keep_or_free(void* block) {
    const std::scoped_lock lock(mutex_);
    const std::size_t bytes = sizes_[block];
    if (spare_bytes_ + bytes > most_bytes_) {
      sizes_.erase(block);
      free_block(block);
      return;
    }
    spare_[bytes].push_back(block);
    spare_bytes_ += bytes;
  }

  void free_all() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [bytes, blocks] : std::exchange(spare_, {})) {
      for (void* const block : blocks) {
        sizes_.erase(block);
        free_block(block);
      }
    }
    spare_bytes_ = 0;
  }

  void keep_at_most(std::size_t bytes) {
    most_bytes_ = bytes;
    free_all();
  }

 private:
  std::mutex mutex_;
  std::unordered_map<void*, std::size_t> sizes_;
  std::unordered_map<std::size_t, std::vector<void*>> spare_;
  std::size_t spare_bytes_ = 0;
  std::atomic<std::size_t> most_bytes_ = 0;
};

// Spare blocks, and the holes that glibc leaves between activations, would add up to half as much
// memory again in a large model. But what is given back has to be faulted in anew, so that waits
// until `bytes` more make the process outgrow all that it has needed.
void make_room_for(std::size_t bytes) {
  constexpr std::size_t interval = 32 * mebibyte;
  constexpr std::size_t least_margin = 128 * mebibyte;
  constexpr std::size_t most_margin = 512 * mebibyte;  // A large model may nearly fill the host.
  thread_local std::size_t since_last_look = 0;
  static std::atomic<std::size_t> most_needed = 0;
  since_last_look += bytes;
  if (since_last_look < interval) return;
  since_last_look = 0;
  const std::size_t needed = most_needed;
  if (resident_bytes() + bytes < needed + std::clamp(needed / 8, least_margin, most_margin)) return;
  SpareBlocks::of_process().free_all();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  most_needed = std::max(needed, resident_bytes());
}

// The memory is LibTorch's own, so it may also be freed in LibTorch's way.
class TendingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    SpareBlocks& spare = SpareBlocks::of_process();
    const bool is_reusable =
        bytes >= least_spare && bytes <= most_spare && !c10::memoryProfilingEnabled();
    const std::size_t size = is_reusable ? block_size_for(bytes) : bytes;
    void* block = is_reusable ? spare.take(size) : nullptr;
    if (block == nullptr) {
      make_room_for(bytes);
      c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(size);
      ask_for_huge_pages(memory.get(), bytes);
      if (!is_reusable) return memory;
      spare.note_size(memory.get(), size);
      block = memory.release_context();
    }
    const auto give_back = [](void* freed) { SpareBlocks::of_process().keep_or_free(freed); };
    return {block, block, give_back, c10::Device(c10::kCPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return c10::GetDefaultCPUAllocator()->raw_deleter();
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// A tensor remembers its allocator, so this one outlasts every emulation.
c10::Allocator* tending_allocator() {
  static TendingAllocator allocator;
  return &allocator;
}

// A program that has an allocator of its own keeps it.
void replace_allocator(const c10::Allocator* old_one, c10::Allocator* new_one) {
  if (c10::GetCPUAllocator() == old_one) c10::SetCPUAllocator(new_one);
}

}  // namespace

TensorMemory::TensorMemory() {
  SpareBlocks::of_process().keep_at_most(most_spare);
  replace_allocator(c10::GetDefaultCPUAllocator(), tending_allocator());
}

TensorMemory::~TensorMemory() {
  replace_allocator(tending_allocator(), c10::GetDefaultCPUAllocator());
  SpareBlocks::of_process().keep_at_most(0);
}

}  // namespace amp_regress
