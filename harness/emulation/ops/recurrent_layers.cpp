#include "harness/emulation/ops/recurrent_layers.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/autocast_policy.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/ops/attention_backend.h"

namespace amp_regress {
namespace {

/// The hidden state, and for an LSTM also the cell's.
using RecurrentState = std::vector<at::Tensor>;

struct CellWeights {
  at::Tensor input;
  at::Tensor hidden;
  at::Tensor input_bias;
  at::Tensor hidden_bias;
  at::Tensor projection;
};

RecurrentState state_in(const OpCall& call) {
  const c10::IValue& state = *call.find("hx");
  return state.isTensor() ? RecurrentState{state.toTensor()} : state.toTensorVector();
}

RecurrentState step_cell(const at::Tensor& input_gates, const RecurrentState& state,
                         const CellWeights& weights) {
  const at::Tensor hidden_gates = at::matmul(state[0], weights.hidden.t());
  if (state.size() == 1) {
    return {std::get<0>(at::_thnn_fused_gru_cell(input_gates, hidden_gates, state[0],
                                                 weights.input_bias, weights.hidden_bias))};
  }
  const auto [hidden, memory, gates] = at::_thnn_fused_lstm_cell(
      input_gates, hidden_gates, state[1], weights.input_bias, weights.hidden_bias);
  return {weights.projection.defined() ? at::matmul(hidden, weights.projection.t()) : hidden,
          memory};
}

// `rows` holds one time step after another. Packed sequences are sorted, so those that have ended,
// or in reverse not yet begun, are the last of the state.
at::Tensor run_direction(const at::Tensor& rows, at::IntArrayRef batch_sizes, RecurrentState& state,
                         const CellWeights& weights, bool in_reverse) {
  std::vector<at::Tensor> steps = at::matmul(rows, weights.input.t()).split_with_sizes(batch_sizes);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    at::Tensor& step = steps[in_reverse ? steps.size() - 1 - i : i];
    const std::int64_t running = step.size(0);
    const bool has_all = running == batch_sizes[0];
    RecurrentState next = state;
    for (at::Tensor& part : next) part = has_all ? part : part.slice(0, 0, running);
    next = step_cell(step, next, weights);
    step = next[0];
    for (std::size_t part = 0; part < state.size(); ++part) {
      state[part] = has_all ? next[part] : at::cat({next[part], state[part].slice(0, running)});
    }
  }
  return at::cat(steps);
}

std::vector<CellWeights> weights_in(const OpCall& call, std::size_t cells) {
  const std::vector<at::Tensor> all = call.find("params")->toTensorVector();
  const std::size_t per_cell = all.size() / cells;
  const bool has_biases = call.find("has_biases")->toBool();
  TORCH_CHECK(per_cell * cells == all.size() && per_cell / 2 == (has_biases ? 2 : 1),
              "got an incorrect number of RNN parameters");
  std::vector<CellWeights> weights;
  for (std::size_t first = 0; first < all.size(); first += per_cell) {
    weights.push_back({.input = all[first],
                       .hidden = all[first + 1],
                       .input_bias = has_biases ? all[first + 2] : at::Tensor(),
                       .hidden_bias = has_biases ? all[first + 3] : at::Tensor(),
                       .projection = per_cell % 2 == 1 ? all[first + per_cell - 1] : at::Tensor()});
  }
  return weights;
}

void run_gated_layers(const OpCall& call) {
  const c10::IValue* const batch_first = call.find("batch_first");
  const bool is_packed = batch_first == nullptr;
  at::Tensor input = call.arguments()[0].toTensor();
  std::vector<std::int64_t> batch_sizes;
  if (is_packed) {
    const at::Tensor sizes = tensor_named(call, "batch_sizes").contiguous();
    batch_sizes.assign(sizes.const_data_ptr<std::int64_t>(),
                       sizes.const_data_ptr<std::int64_t>() + sizes.numel());
  } else {
    if (batch_first->toBool()) input = input.transpose(0, 1);
    batch_sizes.assign(input.size(0), input.size(1));
  }
  const RecurrentState initial = state_in(call);
  const std::int64_t directions = call.find("bidirectional")->toBool() ? 2 : 1;
  const std::int64_t cells = call.find("num_layers")->toInt() * directions;
  TORCH_CHECK(cells > 0 && initial[0].size(0) == cells, "expected a state for each of ", cells,
              " layers and directions, but got ", initial[0].sizes());
  const std::vector<CellWeights> weights = weights_in(call, cells);

  at::Tensor rows = is_packed ? input : input.flatten(0, 1);
  std::vector<std::vector<at::Tensor>> final_states(initial.size());
  for (std::int64_t first = 0; first < cells; first += directions) {
    if (first > 0) {
      rows = at::dropout(rows, call.find("dropout")->toDouble(), call.find("train")->toBool());
    }
    std::vector<at::Tensor> outputs;
    for (std::int64_t cell = first; cell < first + directions; ++cell) {
      RecurrentState state;
      for (const at::Tensor& part : initial) state.push_back(part[cell]);
      outputs.push_back(run_direction(rows, batch_sizes, state, weights[cell], cell > first));
      for (std::size_t i = 0; i < state.size(); ++i) final_states[i].push_back(state[i]);
    }
    rows = at::cat(outputs, 1);
  }
  if (!is_packed) rows = rows.unflatten(0, {input.size(0), input.size(1)});
  std::vector results{!is_packed && batch_first->toBool() ? rows.transpose(0, 1) : rows};
  for (const auto& parts : final_states) results.push_back(at::stack(parts));
  call.finish(results);
}

// cuDNN takes bf16 layers from its release 9.13 on, which PyTorch's wheels have since 2.11.
bool cudnn_takes_layer(const at::Tensor& input) {
  return at::globalContext().userEnabledCuDNN() &&
         (input.scalar_type() != at::kBFloat16 ||
          (is_torch_since(11) && Emulation::current()->profile().capability.major >= 8));
}

void cast_floating_arguments(const OpCall& call, at::ScalarType type) {
  for (c10::IValue& argument : call.arguments()) {
    if (argument.isTensor() && argument.toTensor().is_floating_point()) {
      argument = argument.toTensor().to(type);
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = tensor.to(type);
      argument = tensors;
    }
  }
}

bool run_recurrent_layers(const OpCall& call) {
  const at::Tensor input = call.arguments()[0].toTensor();
  if (!can_emulate(input) || input.numel() == 0) return false;
  const bool is_cudnn = cudnn_takes_layer(input);
  if (is_cudnn) Emulation::current()->note_unemulated(call.schema().name());
  // Autocast gives cuDNN fp16, even when its own dtype is bf16.
  if (const auto type = gpu_autocast_dtype(Placement::current().call)) {
    cast_floating_arguments(call, is_cudnn ? at::kHalf : *type);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (has_word(base_name(call.schema()), "rnn")) {  // The CPU's cell is the GPU's.
    call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, call.stack);
  } else {
    run_gated_layers(call);
  }
  return true;
}

bool run_gated_cell(const OpCall& call) {
  const at::Tensor input = tensor_named(call, "input");
  const RecurrentState state = state_in(call);
  const std::size_t parts = base_name(call.schema()) == "lstm_cell" ? 2 : 1;
  if (!can_emulate(input) || input.numel() == 0 || state.size() != parts) return false;
  const CellWeights weights{.input = tensor_named(call, "w_ih"),
                            .hidden = tensor_named(call, "w_hh"),
                            .input_bias = tensor_named(call, "b_ih"),
                            .hidden_bias = tensor_named(call, "b_hh"),
                            .projection = {}};
  call.finish(step_cell(at::matmul(input, weights.input.t()), state, weights));
  return true;
}

}  // namespace

const CudaKernels& recurrent_layer_kernels() {
  static const CudaKernels kernels{
      {"lstm", run_recurrent_layers},     {"gru", run_recurrent_layers},
      {"rnn_tanh", run_recurrent_layers}, {"rnn_relu", run_recurrent_layers},
      {"lstm_cell", run_gated_cell},      {"gru_cell", run_gated_cell}};
  return kernels;
}

}  // namespace amp_regress
