#include "harness/tracing/tensor_sketch.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "harness/dispatch/tensor_elements.h"
#include "harness/io/digest.h"

namespace amp_regress {
namespace {

std::span<const float> values_in(const at::Tensor& floats) {
  return {floats.const_data_ptr<float>(), static_cast<std::size_t>(floats.numel())};
}

// Converts as many rows at a time as stay in the cache. Fresh memory for all would take longer.
Sketch sketch_by_rows(const at::Tensor& real, const at::Tensor& exact, SketchInput how) {
  constexpr std::int64_t values_at_a_time = 16384;
  const std::int64_t length = std::max<std::int64_t>(1, values_at_a_time / how.width) * how.width;
  const at::Tensor flat = real.view(-1);
  const at::Tensor buffer = at::empty({std::min(length, flat.numel())}, at::kFloat);
  Sketch sketch;
  for (std::int64_t start = 0; start < flat.numel(); start += length) {
    const std::int64_t count = std::min(length, flat.numel() - start);
    how.real = values_in(buffer.narrow(0, 0, count).copy_(flat.narrow(0, start, count)));
    how.exact = exact.defined() ? values_in(exact).subspan(start, count) : how.real;
    sketch.add(sketch_of(how));
    how.first_row += count / how.width;
  }
  return sketch;
}

}  // namespace

bool can_sketch(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !is_python_subclass(tensor) && tensor.has_storage() &&
         !tensor.is_meta() && tensor.numel() > 0 && tensor.storage().nbytes() > 0 &&
         tensor.storage().data() != nullptr;
}

at::Tensor host_floats(const at::Tensor& tensor) {
  if (tensor.is_complex()) return host_floats(at::view_as_real(tensor.resolve_conj()));
  if (tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.is_contiguous()) {
    return tensor.resolve_neg();
  }
  return at::empty(tensor.sizes(), at::TensorOptions(at::kFloat)).copy_(tensor);
}

std::int64_t row_width_of(const at::Tensor& tensor) {
  constexpr std::int64_t least_for_images = 64;
  std::int64_t width = tensor.dim() < 2 ? 1 : tensor.size(-1);
  if (tensor.dim() >= 4) {
    for (auto axis = tensor.dim() - 2; axis > 0 && width < least_for_images; --axis) {
      width *= tensor.size(axis);
    }
  }
  return tensor.is_complex() ? 2 * width : width;
}

int fraction_bits_of(at::ScalarType type) { return limits_of(storage_of(type)).fraction_bits; }

Sketch sketch_of(const at::Tensor& real, const at::Tensor& twin, SketchInput how) {
  how.has_masks = how.has_masks && real.is_floating_point();
  Sketch sketch;
  if (how.width > 0 && real.is_cpu() && real.is_contiguous() && !real.is_complex() &&
      real.scalar_type() != at::kFloat && (how.in_full || !twin.defined())) {
    sketch = sketch_by_rows(real, twin.defined() ? host_floats(twin) : twin, how);
  } else {
    const at::Tensor exact = host_floats(twin.defined() ? twin : real);
    const at::Tensor ours = twin.defined() && how.in_full ? host_floats(real) : exact;
    how.exact = values_in(exact);
    how.real = values_in(ours);
    sketch = sketch_of(how);
  }
  const std::string_view sizes(reinterpret_cast<const char*>(real.sizes().data()),
                               real.dim() * sizeof(std::int64_t));
  sketch.shapes = static_cast<std::uint32_t>(digest_of(sizes));
  if (!real.is_floating_point()) sketch.fraction_bits = fraction_bits_of(at::kFloat);
  return sketch;
}

}  // namespace amp_regress
