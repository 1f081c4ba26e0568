#include "harness/diagnosis/shadow/twins.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

at::ScalarType wide_type_of(const at::Tensor& tensor) {
  return tensor.element_size() < 4 ? at::kFloat : tensor.scalar_type();
}

// A complex tensor is a view of pairs, as in rotary embeddings.
at::ScalarType element_type_of(const at::Tensor& tensor) {
  return c10::toRealValueType(tensor.scalar_type());
}

at::Tensor view_like(const at::Tensor& real, const at::Tensor& flat) {
  if (flat.scalar_type() == wide_type_of(real) && !real.is_conj()) {
    return flat.as_strided(real.sizes(), real.strides(), real.storage_offset());
  }
  const at::Tensor view =
      at::empty({0}, flat.options().dtype(wide_type_of(real)))
          .set_(flat.storage(), real.storage_offset(), real.sizes(), real.strides());
  return real.is_conj() ? view.conj() : view;
}

bool can_stand_for(const at::Tensor& real, const at::Tensor& values) {
  if (values.sizes() != real.sizes() || values.scalar_type() != wide_type_of(real) ||
      values.device() != real.device() || values.is_conj() || !covers_storage(values)) {
    return false;
  }
  for (std::int64_t axis = 0; axis < real.dim(); ++axis) {
    if (real.size(axis) > 1 && values.stride(axis) != real.stride(axis)) return false;
  }
  return true;
}

void write_version(const at::Tensor& real, const at::Tensor& values, at::Tensor& flat) {
  if (covers_storage(real)) {
    if (!values.defined() || can_stand_for(real, values)) {
      flat = values.defined() ? whole_storage_of(values) : at::Tensor();
      return;
    }
    flat = at::empty({real.numel()}, real.options().dtype(wide_type_of(real)));
  } else if (!flat.defined()) {
    if (!values.defined()) return;
    flat = whole_storage_of(real).to(wide_type_of(real), /*non_blocking=*/false, /*copy=*/true);
  } else if (flat.storage().use_count() > 1) {
    flat = flat.clone();
  }
  view_like(real, flat).copy_(values.defined() ? values : real);
}

}  // namespace

bool can_have_twin(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return false;
  if (tensor.scalar_type() != at::kComplexFloat) return is_watchable(tensor);
  return tensor.layout() == at::kStrided && !is_python_subclass(tensor) && tensor.has_storage() &&
         tensor.numel() > 0 && tensor.storage().data() != nullptr;
}

at::Tensor widened(const at::Tensor& tensor) { return tensor.to(wide_type_of(tensor)); }

at::Tensor whole_storage_of(const at::Tensor& tensor) {
  const auto count = static_cast<std::int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  return tensor.as_strided({count}, {1}, 0);
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

Twin* Twins::find(const at::Tensor& real) {
  if (twins_.empty() || !can_have_twin(real)) return nullptr;
  Twin* const twin = twins_.find(real);
  // FSDP resizes storages, of which no op tells.
  const bool fits = twin != nullptr && twin->element == element_type_of(real) &&
                    twin->real_bytes == real.storage().nbytes() && twin->flat[0].defined() &&
                    twin->flat[0].storage().nbytes() > 0;
  return fits ? twin : nullptr;
}

at::Tensor Twins::version_of(const at::Tensor& real, std::size_t version) {
  const Twin* const twin = find(real);
  if (twin == nullptr || !twin->flat[version].defined()) return {};
  return view_like(real, twin->flat[version]);
}

Twin& Twins::store(const at::Tensor& real, const Versions& values) {
  make_room(real.nbytes());
  const bool is_known = find(real) != nullptr;
  Twin& twin = twins_[real];
  if (!is_known) twin = {.element = element_type_of(real), .real_bytes = real.storage().nbytes()};
  for (std::size_t version = 0; version < version_count; ++version) {
    write_version(real, values[version], twin.flat[version]);
  }
  return twin;
}

void Twins::forget(const at::Tensor& real) {
  if (twins_.empty() || !real.has_storage() || real.numel() == 0) return;
  Twin* const twin = find(real);
  if (twin == nullptr || covers_storage(real)) return twins_.erase(real);
  for (at::Tensor& flat : twin->flat) write_version(real, {}, flat);
}

void Twins::note_write(const at::Tensor& real) {
  if (!real.has_storage() || !lenders_.contains(storage_key(real))) return;
  twins_.keep_if([&](const Twin& twin) {
    return std::ranges::none_of(twin.flat, [&](const at::Tensor& flat) {
      return flat.defined() && lenders_.contains(storage_key(flat));
    });
  });
  lenders_.clear();
}

// Nothing tells when a real tensor dies, so the dead are looked for whenever an eighth has been
// added.
void Twins::make_room(std::size_t bytes) {
  constexpr std::size_t least_bytes = std::size_t{1} << 20U;
  if (bytes < bytes_until_sweep_) {
    bytes_until_sweep_ -= bytes;
    return;
  }
  std::size_t living = 0;
  twins_.keep_if([&](const Twin& twin) {
    const bool is_lent = twin.flat[0].defined() && lenders_.contains(storage_key(twin.flat[0]));
    living += is_lent ? 0 : twin.real_bytes;
    return true;
  });
  bytes_until_sweep_ = std::max(least_bytes, living / 8);
}

}  // namespace amp_regress
