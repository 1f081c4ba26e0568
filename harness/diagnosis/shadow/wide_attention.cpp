#include "harness/diagnosis/shadow/wide_attention.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace amp_regress {
namespace {

// Queries are taken in parts, so that a long sequence's scores are never held whole.
constexpr std::int64_t most_scores_at_once = 1 << 22;

class WideAttention {
 public:
  WideAttention(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
    const auto named = [&](std::string_view name) {
      const auto index = schema.argumentIndexWithName(name);
      return index ? arguments[*index] : c10::IValue();
    };
    query_ = named("query").toTensor();
    key_ = named("key").toTensor();
    value_ = named("value").toTensor();
    group_ = query_.dim() < 3 ? 1 : std::max<std::int64_t>(1, query_.size(-3) / key_.size(-3));
    if (group_ > 1) {
      key_ = key_.repeat_interleave(group_, -3);
      value_ = value_.repeat_interleave(group_, -3);
    }
    for (const c10::IValue& bias : {named("attn_mask"), named("attn_bias")}) {
      if (bias.isTensor() && bias.toTensor().defined()) bias_ = bias.toTensor();
    }
    is_causal_ = named("is_causal").toBool();
    scale_ = named("scale").toOptional<double>().value_or(1 / std::sqrt(query_.size(-1)));
    const std::int64_t heads = query_.numel() / query_.size(-1) / query_.size(-2);
    rows_ = std::max<std::int64_t>(1, most_scores_at_once / (heads * key_.size(-2)));
  }

  [[nodiscard]] at::Tensor forward() const {
    std::vector<at::Tensor> parts;
    for (std::int64_t start = 0; start < query_.size(-2); start += rows_) {
      parts.push_back(weights_from(start).matmul(value_));
    }
    return at::cat(parts, -2);
  }

  [[nodiscard]] std::vector<at::Tensor> backward(const at::Tensor& gradient) const {
    std::vector<at::Tensor> of_query;
    std::vector<at::Tensor> of_bias;
    at::Tensor of_key = at::zeros_like(key_);
    at::Tensor of_value = at::zeros_like(value_);
    for (std::int64_t start = 0; start < query_.size(-2); start += rows_) {
      const at::Tensor weights = weights_from(start);
      const at::Tensor of_output = rows_of(gradient, start);
      const at::Tensor of_scores = at::_softmax_backward_data(of_output.matmul(value_.mT()),
                                                              weights, -1, weights.scalar_type());
      of_value.add_(weights.mT().matmul(of_output));
      of_key.add_(of_scores.mT().matmul(rows_of(query_, start)), scale_);
      of_query.push_back(of_scores.matmul(key_).mul_(scale_));
      if (bias_.defined()) of_bias.push_back(of_scores);
    }
    return {at::cat(of_query, -2), summed_by_group(of_key), summed_by_group(of_value),
            of_bias.empty() ? at::Tensor() : at::cat(of_bias, -2)};
  }

 private:
  [[nodiscard]] at::Tensor rows_of(const at::Tensor& tensor, std::int64_t start) const {
    if (tensor.dim() < 2 || tensor.size(-2) == 1) return tensor;
    return tensor.slice(-2, start, start + rows_);
  }

  [[nodiscard]] at::Tensor weights_from(std::int64_t start) const {
    constexpr double hidden = -std::numeric_limits<double>::infinity();
    at::Tensor scores = rows_of(query_, start).matmul(key_.mT()).mul_(scale_);
    if (bias_.defined()) {
      const at::Tensor bias = rows_of(bias_, start);
      scores = bias.is_floating_point() ? scores + bias : scores.masked_fill(~bias, hidden);
    }
    if (is_causal_) {
      const auto all =
          at::ones({scores.size(-2), scores.size(-1)}, scores.options().dtype(at::kBool));
      scores.masked_fill_(all.triu(start + 1), hidden);
    }
    return scores.softmax(-1).nan_to_num_(0);  // A row that is masked throughout gives zeros.
  }

  [[nodiscard]] at::Tensor summed_by_group(const at::Tensor& gradient) const {
    return group_ == 1 ? gradient : gradient.unflatten(-3, {-1, group_}).sum(-3);
  }

  at::Tensor query_;
  at::Tensor key_;
  at::Tensor value_;
  at::Tensor bias_;
  std::int64_t group_ = 1;
  std::int64_t rows_ = 1;
  bool is_causal_ = false;
  double scale_ = 1;
};

}  // namespace

std::vector<at::Tensor> wide_attention(const c10::FunctionSchema& schema,
                                       const torch::jit::Stack& arguments) {
  const WideAttention attention(schema, arguments);
  if (schema.name().ends_with("backward")) return attention.backward(arguments[0].toTensor());
  return {attention.forward()};
}

}  // namespace amp_regress
