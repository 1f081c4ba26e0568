#include "harness/diagnosis/findings/tape/readings.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <unordered_map>

#include "harness/diagnosis/findings/tape/places.h"
#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// Sequences of many lengths would otherwise fill the device with tables of places.
constexpr std::size_t most_cached_places = 4096;

std::vector<float> values_at(const at::Tensor& tensor, const std::vector<std::int64_t>& offsets) {
  std::vector<float> values(offsets.size());
  AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, tensor.scalar_type(), "sample",
                             [&] {
                               const auto* const data = tensor.const_data_ptr<scalar_t>();
                               for (std::size_t i = 0; i < values.size(); ++i)
                                 values[i] = static_cast<float>(data[offsets[i]]);
                             });
  return values;
}

}  // namespace

bool can_be_sampled(const at::Tensor& tensor) {
  if (!tensor.defined()) return false;
  const at::ScalarType type = tensor.scalar_type();
  if (type != at::kLong && type != at::kInt && type != at::kShort && type != at::kByte &&
      type != at::kBool) {
    return is_watchable(tensor) && !is_fp8(type);
  }
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage() &&
         tensor.numel() > 0 && tensor.storage().nbytes() > 0 && tensor.storage().data() != nullptr;
}

std::span<const float> Readings::later(const at::Tensor& values) {
  const std::span<float> room = values_.emplace_back(values.numel());
  read_later(values, room);
  return room;
}

std::span<const float> Readings::all_of(const at::Tensor& tensor) {
  if (defers(tensor)) return later(tensor.clone());
  const at::Tensor values = tensor.to(at::kFloat).contiguous();
  return values_.emplace_back(values.const_data_ptr<float>(),
                              values.const_data_ptr<float>() + values.numel());
}

Sample Readings::sample_of(const at::Tensor& tensor, at::IntArrayRef sizes) {
  if (!defers(tensor)) {
    c10::SmallVector<std::int64_t, 6> strides(sizes.size(), 0);
    const std::size_t added = sizes.size() - tensor.dim();
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.size(dim) > 1) strides[added + dim] = tensor.stride(dim);
    }
    const Places places = places_in(sizes, strides);
    return {values_.emplace_back(values_at(tensor, places.offsets)), places.row_length};
  }
  std::vector<std::int64_t> key{static_cast<std::int64_t>(tensor.device().type()),
                                tensor.get_device()};
  key.insert(key.end(), sizes.begin(), sizes.end());
  auto& [indices, row_length] = places_[key];
  if (!indices.defined()) {
    const Places places = places_in(sizes, c10::contiguous_strides(sizes));
    indices = at::tensor(places.offsets).to(tensor.device(), at::kLong, /*non_blocking=*/true);
    row_length = places.row_length;
  }
  return {later(tensor.expand(sizes).take(indices)), row_length};
}

void Readings::read() {
  // Joining values of one dtype takes few kernels, however many they are.
  std::unordered_map<c10::Device, std::map<at::ScalarType, std::vector<std::size_t>>> groups;
  for (std::size_t i = 0; i < waiting_.size(); ++i) {
    groups[waiting_[i].first.device()][waiting_[i].first.scalar_type()].push_back(i);
  }
  for (const auto& [device, by_dtype] : groups) {
    std::vector<at::Tensor> joined;
    std::vector<std::span<float>> rooms;
    for (const auto& [dtype, places] : by_dtype) {
      std::vector<at::Tensor> parts;
      for (const std::size_t place : places) {
        parts.push_back(waiting_[place].first);
        rooms.push_back(waiting_[place].second);
      }
      joined.push_back(at::cat(parts).to(at::kFloat));
    }
    const at::Tensor all = at::cat(joined).cpu();
    ++transfers_;
    const auto* next = all.const_data_ptr<float>();
    for (const std::span<float> room : rooms) {
      next = std::ranges::copy_n(next, std::ssize(room), room.begin()).in;
    }
  }
  waiting_.clear();
}

void Readings::read_later(const at::Tensor& values, std::span<float> room) {
  waiting_.emplace_back(values.flatten(), room);
}

void Readings::clear() {
  waiting_.clear();
  values_.clear();
  if (places_.size() > most_cached_places) places_.clear();
}

}  // namespace amp_regress
