#include "harness/emulation/ops/convolution.h"

#include <ATen/ATen.h>

#include <vector>

#include "harness/arithmetic/convolution.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/rounding_variant.h"

namespace amp_regress {
namespace {

// A transposed convolution is the ordinary one from its output to its input, run backwards, so
// `shape` always describes an ordinary one.
struct Convolution {
  at::Tensor input;
  at::Tensor weight;
  bool transposed = false;
  bool depthwise = false;
  bool adds_bias_before_rounding = false;
  ConvolutionShape shape;
  Arithmetic arithmetic;
  std::vector<std::int64_t> output_sizes;
  at::MemoryFormat memory_format = at::MemoryFormat::Contiguous;
};

// One value per spatial axis, or one for all, placed after the unused leading axes.
Extent extent_of(at::IntArrayRef values, std::size_t axes, std::int64_t unused) {
  TORCH_CHECK(values.size() == axes || values.size() == 1, "convolution needs 1 or ", axes,
              " values for its stride, padding and dilation, but got ", values);
  Extent extent{unused, unused, unused};
  for (std::size_t i = 0; i < axes; ++i) extent[3 - axes + i] = values[values.size() == 1 ? 0 : i];
  return extent;
}

void check_operands(const at::Tensor& input, const at::Tensor& weight, std::int64_t groups,
                    bool transposed) {
  TORCH_CHECK(weight.dim() >= 3 && weight.dim() <= 5 && input.dim() == weight.dim(),
              "convolution needs an input and a weight of the same rank, from 3 to 5, but got ",
              input.sizes(), " and ", weight.sizes());
  TORCH_CHECK(input.scalar_type() == weight.scalar_type() && can_emulate(input),
              "convolution needs an input and a weight of the same floating dtype, but got ",
              input.scalar_type(), " and ", weight.scalar_type());
  TORCH_CHECK(groups > 0 && weight.size(0) % groups == 0 &&
                  input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups),
              "convolution: a weight of shape ", weight.sizes(), " in ", groups,
              " groups does not fit an input of shape ", input.sizes());
}

Extent output_extent(const ConvolutionShape& shape, const Extent& input, bool transposed,
                     const Extent& output_padding) {
  Extent output{};
  for (std::size_t i = 0; i < output.size(); ++i) {
    TORCH_CHECK(shape.stride[i] > 0 && shape.dilation[i] > 0 && shape.kernel[i] > 0 &&
                    shape.padding[i] >= 0 && output_padding[i] >= 0,
                "convolution needs a positive stride, dilation and kernel size, and no negative "
                "padding");
    TORCH_CHECK(!transposed || output_padding[i] < std::max(shape.stride[i], shape.dilation[i]),
                "convolution needs an output padding below its stride or its dilation");
    const std::int64_t reach = shape.dilation[i] * (shape.kernel[i] - 1) + 1 - 2 * shape.padding[i];
    output[i] = transposed ? (input[i] - 1) * shape.stride[i] + reach + output_padding[i]
                           : (input[i] - reach + shape.stride[i]) / shape.stride[i];
    TORCH_CHECK(output[i] > 0, "convolution: an input axis of ", input[i],
                " is too short for a kernel of ", shape.kernel[i], " with padding ",
                shape.padding[i]);
  }
  return output;
}

// PyTorch's rule, from Convolution.cpp. Otherwise it runs a depthwise kernel of its own.
bool cudnn_takes_depthwise(const Convolution& conv) {
  const ConvolutionShape& shape = conv.shape;
  if (conv.memory_format != at::MemoryFormat::Contiguous) return true;
  if (conv.input.scalar_type() != at::kHalf || conv.input.dim() == 5 || shape.in_channels < 32 ||
      shape.dilation != Extent{1, 1, 1}) {
    return false;
  }
  const std::int64_t kernel = shape.kernel[2];
  const std::int64_t stride = shape.stride[2];
  const std::int64_t width = shape.input[2];
  const bool is_one_row = shape.input[1] == 1;
  if (is_one_row && stride == 1) return true;
  if ((!is_one_row && shape.stride[1] != stride) || shape.kernel[1] != kernel || kernel > 5 ||
      kernel % 2 == 0 || width < 7 || stride > 2) {
    return false;
  }
  if (stride == 1) return true;
  if (shape.batch == 1) return kernel > 1 || width <= 28;
  if (kernel == 1) return shape.batch <= 16 && shape.in_channels >= 128 && width == 7;
  return shape.in_channels >= (width >= 28 ? 256 : 512);
}

// PyTorch gives a convolution to cuDNN, to cuBLAS, or to a depthwise kernel of its own.
void follow_backend(Convolution& conv) {
  const Emulation& emulation = *Emulation::current();
  const at::ScalarType type = conv.input.scalar_type();
  if (!at::globalContext().userEnabledCuDNN() ||
      (type == at::kBFloat16 && emulation.profile().capability.major < 8)) {
    // PyTorch unfolds the input for cuBLAS, whose TF32 switch is another.
    if (!conv.depthwise) conv.arithmetic = emulation.arithmetic(Operation::matrix_product, type);
  } else if (conv.depthwise) {
    conv.adds_bias_before_rounding = !cudnn_takes_depthwise(conv);
  } else if (conv.arithmetic.block_size > 0 && !conv.transposed) {
    // As measured on an H200, Tensor Core kernels take 128 bytes of channels at a time.
    conv.shape.channels_per_chunk = 128 / conv.input.element_size();
  }
}

Convolution read_convolution(const OpCall& call) {
  Convolution conv;
  conv.input = call.find("input")->toTensor();
  conv.weight = call.find("weight")->toTensor();
  conv.transposed = call.find("transposed")->toBool();
  ConvolutionShape& shape = conv.shape;
  shape.groups = call.find("groups")->toInt();
  check_operands(conv.input, conv.weight, shape.groups, conv.transposed);

  const std::size_t axes = conv.weight.dim() - 2;
  const auto read = [&](std::string_view name, std::int64_t unused) {
    return extent_of(call.find(name)->toDimVector(), axes, unused);
  };
  shape.batch = conv.input.size(0);
  shape.in_channels = conv.weight.size(1) * shape.groups;
  shape.out_channels = conv.weight.size(0);
  shape.kernel = extent_of(conv.weight.sizes().slice(2), axes, 1);
  shape.stride = read("stride", 1);
  shape.padding = read("padding", 0);
  shape.dilation = read("dilation", 1);
  shape.input = extent_of(conv.input.sizes().slice(2), axes, 1);
  shape.output = output_extent(shape, shape.input, conv.transposed,
                               conv.transposed ? read("output_padding", 0) : Extent{});
  conv.output_sizes = {shape.batch, conv.transposed ? shape.in_channels : shape.out_channels};
  conv.output_sizes.insert(conv.output_sizes.end(), shape.output.end() - axes, shape.output.end());
  if (conv.transposed) std::swap(shape.input, shape.output);

  conv.depthwise = !conv.transposed && shape.groups > 1 && shape.groups == shape.in_channels;
  conv.arithmetic = Emulation::current()->arithmetic(
      conv.depthwise ? Operation::depthwise_convolution : Operation::convolution,
      conv.input.scalar_type());
  conv.memory_format = conv.input.suggest_memory_format();
  if (conv.memory_format == at::MemoryFormat::Contiguous) {
    conv.memory_format = conv.weight.suggest_memory_format();
  }
  conv.adds_bias_before_rounding = conv.depthwise;
  follow_backend(conv);
  shape.use.rounds_to_bf16 =
      conv.input.scalar_type() == at::kBFloat16 && !conv.adds_bias_before_rounding;
  return conv;
}

using Kernel = void (*)(const Arithmetic&, const ConvolutionShape&, Elements, Elements, float*);

at::Tensor run_kernel(Kernel kernel, const Convolution& conv, const at::Tensor& first,
                      const at::Tensor& second, at::IntArrayRef sizes) {
  at::Tensor sums = at::empty(sizes, first.options().dtype(at::kFloat));
  if (first.numel() == 0 || second.numel() == 0) return sums.zero_();
  const at::Tensor dense_first = first.contiguous();
  const at::Tensor dense_second = second.contiguous();
  kernel(conv.arithmetic, conv.shape, elements_of(dense_first), elements_of(dense_second),
         sums.mutable_data_ptr<float>());
  return sums;
}

// Each filter in the order of its sum.
at::Tensor in_chunks(const at::Tensor& weight, std::int64_t channels_per_chunk) {
  if (channels_per_chunk == 1 || weight.numel() == weight.size(0) * weight.size(1)) return weight;
  std::vector<at::Tensor> chunks = weight.flatten(2).split(channels_per_chunk, 1);
  for (at::Tensor& chunk : chunks) chunk = chunk.mT().flatten(1);
  return chunks.size() == 1 ? chunks[0] : at::cat(chunks, 1);
}

at::Tensor towards_output(const Convolution& conv, const at::Tensor& data, at::IntArrayRef sizes) {
  return run_kernel(convolve, conv, vary_order(data, 1, conv.shape.groups),
                    in_chunks(vary_order(conv.weight, 1), conv.shape.channels_per_chunk), sizes);
}

at::Tensor towards_input(const Convolution& conv, const at::Tensor& data, at::IntArrayRef sizes) {
  return run_kernel(convolve_input_gradient, conv, vary_order(data, 1, conv.shape.groups),
                    vary_order(conv.weight, 0, conv.shape.groups), sizes);
}

at::Tensor rounded(const Convolution& conv, const at::Tensor& sums) {
  return sums.to(conv.input.scalar_type()).contiguous(conv.memory_format);
}

}  // namespace

void emulate_convolution(const OpCall& call) {
  const Convolution conv = read_convolution(call);
  at::Tensor sums =
      (conv.transposed ? towards_input : towards_output)(conv, conv.input, conv.output_sizes);
  const auto bias = call.find("bias")->toOptional<at::Tensor>().value_or(at::Tensor());
  if (bias.defined()) {
    const at::ScalarType type = conv.input.scalar_type();
    TORCH_CHECK(bias.dim() == 1 && bias.size(0) == sums.size(1) && bias.scalar_type() == type,
                "convolution needs a bias of ", sums.size(1), " ", type, " values, but got ",
                bias.sizes(), " of ", bias.scalar_type());
    // PyTorch adds the bias to cuDNN's rounded result. Its own depthwise kernel rounds only once.
    if (!conv.adds_bias_before_rounding) sums = sums.to(type).to(at::kFloat);
    std::vector<std::int64_t> per_channel(sums.dim(), 1);
    per_channel[1] = bias.size(0);
    sums.add_(bias.to(at::kFloat).reshape(per_channel));
  }
  call.finish({rounded(conv, sums)});
}

void emulate_convolution_backward(const OpCall& call) {
  const Convolution conv = read_convolution(call);
  const at::Tensor gradient = call.find("grad_output")->toTensor();
  TORCH_CHECK(gradient.sizes() == at::IntArrayRef(conv.output_sizes) &&
                  gradient.scalar_type() == conv.input.scalar_type(),
              "convolution_backward needs a ", conv.input.scalar_type(), " gradient of shape ",
              at::IntArrayRef(conv.output_sizes), ", but got ", gradient.scalar_type(), " ",
              gradient.sizes());
  const c10::List<bool> wanted = call.find("output_mask")->toBoolList();

  std::vector<at::Tensor> gradients(3);
  if (wanted[0]) {
    gradients[0] = rounded(conv, (conv.transposed ? towards_output : towards_input)(
                                     conv, gradient, conv.input.sizes()));
  }
  if (wanted[1]) {
    const at::Tensor output_side = vary_order(conv.transposed ? conv.input : gradient, 0);
    const at::Tensor input_side = vary_order(conv.transposed ? gradient : conv.input, 0);
    gradients[1] = rounded(conv, run_kernel(convolve_weight_gradient, conv, output_side, input_side,
                                            conv.weight.sizes()));
  }
  if (wanted[2]) {
    gradients[2] = gradient.to(at::kFloat)
                       .contiguous()
                       .flatten(2)
                       .sum(at::IntArrayRef{0, 2})
                       .to(gradient.scalar_type());
  }
  call.finish(gradients);
}

}  // namespace amp_regress
