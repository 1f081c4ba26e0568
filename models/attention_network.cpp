#include "models/attention_network.h"

#include <ATen/ATen.h>

#include <cmath>
#include <utility>

namespace amp_regress::models {

AttentionNetwork::AttentionNetwork(AttentionNetworkOptions options, Random& random)
    : options_(std::move(options)) {
  const auto linear = [&](const char* name, std::int64_t inputs, std::int64_t outputs) {
    return register_module(name, std::make_shared<Linear>(inputs, outputs, random));
  };
  query = linear("query", options_.inputs, options_.head_size);
  key = linear("key", options_.inputs, options_.head_size);
  value_ = linear("value", options_.inputs, options_.head_size);
  if (options_.rotary) register_module("rotary", options_.rotary);
  attention_ = register_module("attention", std::make_shared<torch::nn::Module>());
  output_ = linear("output", options_.head_size, options_.inputs);
  head_ = linear("head", options_.inputs, options_.outputs);
}

at::Tensor AttentionNetwork::compute(const at::Tensor& input) {
  at::Tensor queries = query->forward(input);
  at::Tensor keys = key->forward(input);
  if (options_.rotary) {
    const auto rotated = options_.rotary->forward(at::stack({queries, keys})).unbind();
    queries = rotated[0];
    keys = rotated[1];
  }
  const at::Tensor attended = attend(queries, keys, value_->forward(input));
  return head_->forward(input + output_->forward(attended));
}

at::Tensor AttentionNetwork::attend(const at::Tensor& queries, const at::Tensor& keys,
                                    const at::Tensor& values) {
  const ModuleCall call(*attention_);
  // One statement each: compilers evaluate arguments in different orders.
  const at::Tensor q = call.input(queries);
  const at::Tensor k = call.input(keys);
  const at::Tensor v = call.input(values);
  return at::bmm(options_.scores(q, k).softmax(-1), v);
}

at::Tensor scaled_scores(const at::Tensor& queries, const at::Tensor& keys) {
  return at::bmm(queries, keys.mT()) / std::sqrt(static_cast<double>(keys.size(-1)));
}

}  // namespace amp_regress::models
