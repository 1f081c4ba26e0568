#include "harness/emulation/placement.h"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/native/SparseTensorUtils.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <utility>

#include "harness/dispatch/subclasses.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// As on a real machine, each place has its own allocator, and a storage remembers the one that it
// belongs to. So the record needs no table and no lock, and ends with the storage.
class PlaceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    return c10::GetCPUAllocator()->allocate(bytes);
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

auto& place_allocators() {
  static std::array<PlaceAllocator, static_cast<std::size_t>(Place::gpu) + 1> allocators;
  return allocators;
}

Place place_in(const c10::StorageImpl* memory) {
  for (std::size_t i = 0; memory != nullptr && i < place_allocators().size(); ++i) {
    if (memory->allocator() == &place_allocators()[i]) return static_cast<Place>(i);
  }
  return Place::unnamed;
}

void put_at(c10::StorageImpl* memory, Place place) {
  if (memory == nullptr || memory->device_type() != c10::kCPU) return;
  memory->set_allocator(&place_allocators().at(static_cast<std::size_t>(place)));
}

// The storage of its values, if it has one.
c10::StorageImpl* memory_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  if (const auto* const batched = at::functorch::maybeGetBatchedImpl(tensor)) {
    return memory_of(batched->value());
  }
  if (const auto* const wrapper = at::functorch::maybeGetTensorWrapper(tensor)) {
    return memory_of(wrapper->value());
  }
  if (const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage()) {
    return storage.unsafeGetStorageImpl();
  }
  if (tensor.is_sparse()) return memory_of(at::sparse::get_sparse_impl(tensor)->values());
  return tensor.key_set().has(c10::DispatchKey::SparseCsr)
             ? memory_of(at::sparse_csr::get_sparse_csr_impl(tensor)->values())
             : nullptr;
}

// A subclass that only wraps other tensors, such as DTensor, is where those are.
Place place_inside(const at::Tensor& wrapper) {
  try {
    Place place = Place::host;
    for (const at::Tensor& part : plain_parts(wrapper)) place = std::max(place, place_of(part));
    if (place != Place::unnamed) set_place(wrapper, place);
    return place;
  } catch (const std::exception&) {  // It is still being made, or does not show its parts.
    return Place::unnamed;
  }
}

template <typename Visit>
void visit_tensors_in(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) return visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) visit_tensors_in(item, visit);
}

std::atomic<bool> computed_on_gpu = false;

}  // namespace

Place place_of(const at::Tensor& tensor) {
  c10::StorageImpl* const memory = memory_of(tensor);
  const Place place = place_in(memory);
  const bool only_wraps = place == Place::unnamed && memory != nullptr &&
                          is_python_subclass(tensor) && memory->device_type() == c10::kCPU &&
                          !memory->_mutable_data_ptr_no_checks();
  return only_wraps ? place_inside(tensor) : place;
}

void set_place(const at::Tensor& tensor, Place place) { put_at(memory_of(tensor), place); }

Place place_of(const c10::Storage& storage) { return place_in(storage.unsafeGetStorageImpl()); }

void set_place(const c10::Storage& storage, Place place) {
  put_at(storage.unsafeGetStorageImpl(), place);
}

bool is_on_gpu(Place place) {
  return place == Place::gpu || (place > Place::host && !Placement::current().unnamed_is_host);
}

Placement& Placement::current() {
  thread_local Placement placement;
  return placement;
}

Operands::Operands(const OpCall& call) {
  for (const c10::IValue& argument : call.arguments()) {
    visit_tensors_in(argument, [&](const at::Tensor& tensor) { add(tensor); });
  }
}

void Operands::add(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  memory_.push_back(memory_of(tensor));
  greatest_ = std::max(greatest_.value_or(Place::host), place_of(tensor));
  need_gradients_ = need_gradients_ || tensor.requires_grad();
  have_16_bits_ = have_16_bits_ || is_low_precision(tensor.scalar_type());
}

Place Operands::place_of_op() const {
  const Placement& thread = Placement::current();
  if (thread.call_decides || !greatest_) return thread.call;
  return thread.call == Place::with_parameter ? std::max(*greatest_, thread.call) : *greatest_;
}

void Operands::place_result(const at::Tensor& result, Place place) const {
  c10::StorageImpl* const memory = memory_of(result);
  if (place != Place::unnamed && place_in(memory) == Place::unnamed &&
      std::ranges::find(memory_, memory) == memory_.end()) {
    put_at(memory, place);
  }
}

CallAt::CallAt(Place place, bool decides)
    : outer_(std::exchange(Placement::current().call, place)),
      outer_decides_(std::exchange(Placement::current().call_decides, decides)) {}

CallAt::~CallAt() {
  Placement::current().call = outer_;
  Placement::current().call_decides = outer_decides_;
}

void run_placed(const OpCall& call, void (*on_gpu)(const OpCall&), void (*on_host)(const OpCall&)) {
  const Operands operands(call);
  const Place place = operands.place_of_op();
  if (is_on_gpu(place) && !has_computed_on_gpu() && operands.count() > 1 &&
      (operands.need_gradients() || operands.have_16_bits()) &&
      base_name(call.schema()) != "copy") {
    note_computing_on_gpu();
  }
  {
    const CallAt here(place, /*decides=*/true);
    (is_on_gpu(place) ? on_gpu : on_host)(call);
  }
  const auto& returns = call.schema().returns();
  for (std::size_t i = 0; place != Place::unnamed && i < returns.size(); ++i) {
    if (returns[i].alias_info() != nullptr) continue;
    visit_tensors_in(call.results()[i],
                     [&](const at::Tensor& result) { operands.place_result(result, place); });
  }
}

bool has_computed_on_gpu() { return computed_on_gpu.load(std::memory_order_relaxed); }

void note_computing_on_gpu() { computed_on_gpu.store(true, std::memory_order_relaxed); }

}  // namespace amp_regress
