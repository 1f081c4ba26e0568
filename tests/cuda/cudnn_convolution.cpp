// Stands in for cuda/cudnn_convolution.cu, with the emulator's chains of multiply-adds.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <vector>

#include "cuda/interface.h"
#include "harness/arithmetic/convolution.h"

const char* amp_regress_cudnn_convolution(const amp_regress::cuda::Convolution* work) {
  using namespace amp_regress;
  if (std::getenv("STAND_IN_CRASHES") != nullptr) std::abort();
  const Extent image{1, work->side, work->side};
  std::vector<float> sums(work->batch * work->out_channels * image[1] * image[2]);
  convolve({.input = Format::fp16, .accumulator = work->sums_in_fp16 ? Format::fp16 : Format::fp32},
           {.batch = work->batch,
            .in_channels = work->in_channels,
            .out_channels = work->out_channels,
            .input = image,
            .output = image,
            .kernel = {1, work->kernel, work->kernel},
            .padding = {0, work->kernel / 2, work->kernel / 2}},
           {.data = work->input, .storage = Format::fp16},
           {.data = work->weight, .storage = Format::fp16}, sums.data());
  std::ranges::transform(sums, work->output, [](float sum) {
    return std::bit_cast<std::uint16_t>(static_cast<_Float16>(sum));
  });
  return nullptr;
}
