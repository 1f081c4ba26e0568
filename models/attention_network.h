#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "models/layers.h"

namespace amp_regress::models {

struct AttentionNetworkOptions {
  std::int64_t inputs = 0;
  std::int64_t head_size = 0;
  std::int64_t outputs = 0;
  /// The logits of the attention weights, from queries and keys of batch x position x head size.
  std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> scores;
  LayerPointer rotary;  ///< If there is one, it gets the queries and the keys, stacked.
};

/// Class scores for each position: linear layers "query", "key" and "value", any "rotary", one
/// head of "attention", its "output" added to the input, and a linear "head".
class AttentionNetwork : public Layer {
 public:
  AttentionNetwork(AttentionNetworkOptions options, Random& random);
  at::Tensor compute(const at::Tensor& input) override;

  std::shared_ptr<Linear> query;
  std::shared_ptr<Linear> key;

 private:
  at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values);

  AttentionNetworkOptions options_;
  LayerPointer value_;
  std::shared_ptr<torch::nn::Module> attention_;
  LayerPointer output_;
  LayerPointer head_;
};

/// Each query's product with each key, divided afterwards by the root of the head size.
at::Tensor scaled_scores(const at::Tensor& queries, const at::Tensor& keys);

}  // namespace amp_regress::models
