#include "harness/emulation/tensor_memory.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <memory>

namespace amp_regress {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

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

// glibc neither reuses a hole between activations for the next tensor of that size, nor gives it
// back. In a large model they would add up to half as much memory again. But what is given back
// has to be faulted in anew, so that waits until the process outgrows all that it has needed.
void return_holes_after(std::size_t bytes) {
  constexpr std::size_t interval = 32 * mebibyte;
  constexpr std::size_t least_margin = 128 * mebibyte;
  constexpr std::size_t most_margin = 512 * mebibyte;  // A large model may nearly fill the host.
  thread_local std::size_t since_last_look = 0;
  static std::atomic<std::size_t> most_needed = 0;
  since_last_look += bytes;
  if (since_last_look < interval) return;
  since_last_look = 0;
  const std::size_t needed = most_needed;
  if (resident_bytes() < needed + std::clamp(needed / 8, least_margin, most_margin)) return;
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  most_needed = std::max(needed, resident_bytes());
}

// The memory is LibTorch's own, and is freed in its way.
class TendingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    return_holes_after(bytes);
    ask_for_huge_pages(memory.get(), bytes);
    return memory;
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
  replace_allocator(c10::GetDefaultCPUAllocator(), tending_allocator());
}

TensorMemory::~TensorMemory() {
  replace_allocator(tending_allocator(), c10::GetDefaultCPUAllocator());
}

}  // namespace amp_regress
