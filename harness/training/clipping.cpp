#include "harness/training/clipping.h"

#include <ATen/ATen.h>

#include <vector>

namespace amp_regress {

void clip_grad_norm(at::TensorList gradients, double max_norm) {
  if (gradients.empty()) return;
  std::vector<at::Tensor> norms;
  for (const at::Tensor& gradient : gradients) norms.push_back(at::linalg_vector_norm(gradient));
  const at::Tensor total = at::linalg_vector_norm(at::stack(norms));
  const at::Tensor factor = ((total + 1e-6).reciprocal() * max_norm).clamp_max(1);
  for (const at::Tensor& gradient : gradients) gradient.mul_(factor);
}

}  // namespace amp_regress
