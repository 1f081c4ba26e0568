#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "harness/diagnosis/observed/tensor_facts.h"

namespace amp_regress {

/// A value for each storage, which all views of it share. It keeps no storage alive.
template <typename Value>
class ByMemory {
 public:
  [[nodiscard]] bool empty() const { return entries_.empty(); }

  Value* find(const at::Tensor& tensor) {
    const auto found = entries_.find(storage_key(tensor));
    return found == entries_.end() ? nullptr : &found->second.value;
  }

  Value& operator[](const at::Tensor& tensor) {
    if (Value* const known = find(tensor)) return *known;
    if (entries_.size() >= sweep_at_) sweep();
    return entries_.emplace(storage_key(tensor), Entry{tensor.storage().getWeakStorageImpl(), {}})
        .first->second.value;
  }

  void erase(const at::Tensor& tensor) { entries_.erase(storage_key(tensor)); }

  /// Calls `keeps` for each value whose storage lives, and drops all others.
  void keep_if(auto keeps) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const bool stays = !entry->second.memory.expired() && keeps(entry->second.value);
      entry = stays ? std::next(entry) : entries_.erase(entry);
    }
    sweep_at_ = 2 * entries_.size() + 64;
  }

  void sweep() {
    keep_if([](const Value&) { return true; });
  }

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;  ///< Keeps its address from being reused.
    Value value;
  };

  std::unordered_map<const void*, Entry> entries_;
  std::size_t sweep_at_ = 0;
};

}  // namespace amp_regress
