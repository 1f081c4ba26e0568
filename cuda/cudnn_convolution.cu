// One convolution, straight through cuDNN, with the type of its sums requested explicitly. PyTorch
// has no switch for that. This is the API that cuDNN 9 deprecates and keeps, since there a request
// names one algorithm, and no heuristic chooses another.
#include <cudnn.h>

#include <type_traits>

#include "cuda/interface.h"
#include "cuda/runtime.h"

namespace amp_regress::cuda {
namespace {

void check_cudnn(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string(call) + ": " + cudnnGetErrorString(status));
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudnnStatus_t (*)(Handle)>;

template <typename Handle>
Owned<Handle> create(cudnnStatus_t (*make)(Handle*), cudnnStatus_t (*destroy)(Handle)) {
  Handle handle = nullptr;
  check_cudnn(make(&handle), "starting cuDNN");
  return {handle, destroy};
}

Owned<cudnnTensorDescriptor_t> describe_images(const Convolution& work, int channels) {
  auto images = create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  check_cudnn(cudnnSetTensor4dDescriptor(images.get(), CUDNN_TENSOR_NCHW, CUDNN_DATA_HALF,
                                         work.batch, channels, work.side, work.side),
              "cudnnSetTensor4dDescriptor");
  return images;
}

Owned<cudnnFilterDescriptor_t> describe_filters(const Convolution& work) {
  auto filters = create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  check_cudnn(
      cudnnSetFilter4dDescriptor(filters.get(), CUDNN_DATA_HALF, CUDNN_TENSOR_NCHW,
                                 work.out_channels, work.in_channels, work.kernel, work.kernel),
      "cudnnSetFilter4dDescriptor");
  return filters;
}

Owned<cudnnConvolutionDescriptor_t> describe_convolution(const Convolution& work) {
  auto convolution = create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  const int padding = work.kernel / 2;
  check_cudnn(cudnnSetConvolution2dDescriptor(
                  convolution.get(), padding, padding, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION,
                  work.sums_in_fp16 ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT),
              "cudnnSetConvolution2dDescriptor");
  // Without Tensor Cores, so that every card computes as the affected ones must.
  check_cudnn(cudnnSetConvolutionMathType(convolution.get(), CUDNN_FMA_MATH),
              "cudnnSetConvolutionMathType");
  return convolution;
}

void run(const Convolution& work) {
  const auto handle = create(cudnnCreate, cudnnDestroy);
  const auto x = describe_images(work, work.in_channels);
  const auto w = describe_filters(work);
  const auto convolution = describe_convolution(work);
  const auto y = describe_images(work, work.out_channels);

  // These two form the plain sum of products; FFT and Winograd do not.
  cudnnConvolutionFwdAlgo_t algorithm = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
  std::size_t workspace_bytes = 0;
  const auto size_workspace = [&] {
    return cudnnGetConvolutionForwardWorkspaceSize(
        handle.get(), x.get(), w.get(), convolution.get(), y.get(), algorithm, &workspace_bytes);
  };
  if (size_workspace() != CUDNN_STATUS_SUCCESS) {
    algorithm = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
    check_cudnn(size_workspace(), "cudnnGetConvolutionForwardWorkspaceSize");
  }

  const std::size_t channel_bytes = sizeof(std::uint16_t) * work.batch * work.side * work.side;
  const std::size_t weight_bytes =
      sizeof(std::uint16_t) * work.out_channels * work.in_channels * work.kernel * work.kernel;
  const DeviceMemory input = upload(work.input, channel_bytes * work.in_channels);
  const DeviceMemory weight = upload(work.weight, weight_bytes);
  const DeviceMemory output = allocate(channel_bytes * work.out_channels);
  const DeviceMemory workspace = allocate(workspace_bytes);
  const float alpha = 1;  // cuDNN takes both as float for fp16 tensors.
  const float beta = 0;
  check_cudnn(cudnnConvolutionForward(handle.get(), &alpha, x.get(), input.get(), w.get(),
                                      weight.get(), convolution.get(), algorithm, workspace.get(),
                                      workspace_bytes, &beta, y.get(), output.get()),
              "cudnnConvolutionForward");
  download(work.output, output, channel_bytes * work.out_channels);
}

}  // namespace
}  // namespace amp_regress::cuda

const char* amp_regress_cudnn_convolution(const amp_regress::cuda::Convolution* work) {
  return amp_regress::cuda::error_of(amp_regress::cuda::run, *work);
}
