// Emulated work beside stock LibTorch in fp32, at its default settings, on one thread.
// The values are ordinary. Tiles with products below 2^-100 or factors above 2^65 run 5 to 8 times
// slower, because the quick kernel is not exact for them.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <cstdlib>

#include "benchmarks/side_by_side.h"
#include "harness/arithmetic/matmul.h"
#include "harness/arithmetic/vector_target.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/device_scope.h"
#include "harness/training/trainer.h"
#include "models/efficientnet.h"

namespace amp_regress {
namespace {

using Work = std::function<void()>;

TimedWork stock(const Work& work) {
  return [work] { return seconds_for(work); };
}

TimedWork emulated(std::string_view gpu, Format precision, const Work& work) {
  return [=] {
    const DeviceScope device(emulated_gpu(*find_profile(gpu)), precision);
    return seconds_for(work);
  };
}

struct Product {
  std::int64_t rows = 256;
  std::int64_t columns = 256;
  std::int64_t terms = 1152;

  [[nodiscard]] double multiply_adds() const { return static_cast<double>(rows * columns * terms); }
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> operands(Format format) const {
    Random random(0);
    return {random.normal({rows, terms}).to(dtype_of(format)),
            random.normal({terms, columns}).to(dtype_of(format))};
  }
  [[nodiscard]] Work mm(Format format) const {
    return [pair = operands(format)] { at::mm(pair.first, pair.second); };
  }
};

void time_mm(benchmark::State& state, std::string_view gpu, Format format, Product product) {
  compare(state, emulated(gpu, format, product.mm(format)), stock(product.mm(Format::fp32)),
          product.multiply_adds());
}

// Beside the same GPU's fp16 product, in the layout that fp8 needs.
void time_scaled_mm(benchmark::State& state, std::string_view gpu, bool fast, Product product) {
  const auto operands = [&](Format format) {
    const auto [a, b] = product.operands(format);
    return std::pair(a, b.t().contiguous().t());
  };
  const Work in_fp8 = [pair = operands(Format::e4m3), one = at::ones({}), fast] {
    at::_scaled_mm(pair.first, pair.second, one, one, {}, {}, at::kHalf, fast);
  };
  const Work in_fp16 = [pair = operands(Format::fp16)] { at::mm(pair.first, pair.second); };
  compare(state, emulated(gpu, Format::e4m3, in_fp8), emulated(gpu, Format::fp16, in_fp16),
          product.multiply_adds());
}

// No PyTorch matrix product asks for fp16 sums, so this calls the convolutions' kernel directly.
void time_fp16_chain(benchmark::State& state, Product product) {
  const auto [a, b] = product.operands(Format::fp16);
  const auto view = [](const at::Tensor& matrix) {
    return MatrixView{elements_of(matrix), matrix.size(0), matrix.size(1), matrix.size(1), 1};
  };
  const Arithmetic chain =
      arithmetic_for(*find_profile("gtx1660"), Operation::convolution, Format::fp16);
  const at::Tensor sums = at::empty({product.rows, product.columns});
  compare(state, stock([&] { matmul(chain, view(a), view(b), sums.mutable_data_ptr<float>()); }),
          stock(product.mm(Format::fp32)), product.multiply_adds());
}

void time_convolution(benchmark::State& state, std::string_view gpu, std::int64_t batch) {
  constexpr std::int64_t channels = 128;
  constexpr std::int64_t side = 32;
  const auto forward_and_backward = [batch](at::ScalarType type) -> Work {
    Random random(0);
    const at::Tensor input = random.normal({batch, channels, side, side}).to(type).requires_grad_();
    const at::Tensor weight =
        random.normal({channels, channels, 3, 3}, 0, 0.03).to(type).requires_grad_();
    const at::Tensor gradient = random.normal(input.sizes()).to(type);
    return [=] {
      at::conv2d(input, weight, {}, 1, 1).backward(gradient);
      input.mutable_grad().reset();
      weight.mutable_grad().reset();
    };
  };
  compare(state, emulated(gpu, Format::fp16, forward_and_backward(at::kHalf)),
          stock(forward_and_backward(at::kFloat)),
          static_cast<double>(3 * batch * side * side * channels * channels * 9));
}

// Forward, backward and AdamW, on a batch of 4 images of 64 x 64.
Work efficientnet_step(Precision precision, bool record_gradients) {
  const auto task = [](Random& random) {
    const auto network = std::make_shared<models::EfficientNetB0>(1000, random);
    const auto loss = [network](const MicroBatch& batch) {
      const at::Tensor images = batch.random.normal({4, 3, 64, 64});
      const Autocast amp = batch.autocast();
      return at::cross_entropy_loss(network->forward(images), batch.random.integers({4}, 1000));
    };
    // Low enough that no step overflows and so saves the optimiser's work.
    return Task{.model = network,
                .loss = loss,
                .optimizer = {.algorithm = Algorithm::adamw, .learning_rate = 1e-5},
                .scaling = {.dynamic = {.init_scale = 64}}};
  };
  const auto trainer = std::make_shared<Trainer>(
      task, TrainerOptions{.precision = precision,
                           .scaler = precision == Precision::fp16 ? Scaler::dynamic : Scaler::off,
                           .record_gradients = record_gradients});
  return [trainer] {
    const bool skipped = trainer->step().skipped;
    TORCH_CHECK(!skipped, "a skipped step would flatter the benchmark");
  };
}

TimedWork emulated_step(bool record_gradients) {
  return emulated("a100", Format::fp16, efficientnet_step(Precision::fp16, record_gradients));
}

void add(const std::string& name, int iterations,
         const std::function<void(benchmark::State&)>& run) {
  // NOLINTNEXTLINE(readability-redundant-string-cstr): Google Benchmark 1.7 takes no std::string.
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Iterations(iterations)
      ->Unit(benchmark::kMillisecond);
}

void add_products(std::string_view size, int iterations, Product product) {
  add(fmt::format("mm{}/fp32_chain", size), iterations,
      [=](auto& state) { time_mm(state, "a100", Format::fp32, product); });
  add(fmt::format("mm{}/fp16_chain", size), iterations,
      [=](auto& state) { time_fp16_chain(state, product); });
  for (const Profile& profile : profiles()) {
    for (const Format format : {Format::fp16, Format::bf16, Format::tf32}) {
      const bool has_blocks =
          arithmetic_for(profile, Operation::matrix_product, format).block_size > 0;
      if (!has_blocks || (!size.empty() && profile.name != "a100")) continue;
      add(fmt::format("mm{}/{}_{}", size, profile.name, name_of(format)), iterations,
          [=](auto& state) { time_mm(state, profile.name, format, product); });
    }
  }
}

void add_benchmarks() {
  add_products("", 40, {});
  add_products("_10x_terms", 8, {.terms = 11520});
  add_products("_10x_rows", 8, {.rows = 2560});
  // The sums of Llama 3 8B: over its width, its feed-forward layer and its vocabulary.
  for (const std::int64_t terms : {4096, 14336, 128256}) {
    for (const std::string_view gpu : {"a100", "h100"}) {
      add(fmt::format("mm_{}_terms/{}_bf16", terms, gpu), terms > 100000 ? 2 : 8,
          [=](auto& state) { time_mm(state, gpu, Format::bf16, {.terms = terms}); });
    }
  }
  for (const std::string_view gpu : {"ada", "h100", "b200"}) {
    for (const bool fast : {false, true}) {
      add(fmt::format("scaled_mm_beside_fp16/{}{}", gpu, fast ? "_fast_accum" : ""), 40,
          [=](auto& state) { time_scaled_mm(state, gpu, fast, {}); });
    }
  }
  for (const std::string_view gpu : {"a100", "gtx1660"}) {
    add(fmt::format("conv/{}_fp16", gpu), 10,
        [=](auto& state) { time_convolution(state, gpu, 4); });
    add(fmt::format("conv_10x_batch/{}_fp16", gpu), 2,
        [=](auto& state) { time_convolution(state, gpu, 40); });
  }
  add("efficientnet_step/a100_fp16", 10, [](auto& state) {
    compare(state, emulated_step(false), stock(efficientnet_step(Precision::fp32, false)));
  });
  add("recording_the_trace/a100_fp16", 10,
      [](auto& state) { compare(state, emulated_step(true), emulated_step(false)); });
}

}  // namespace
}  // namespace amp_regress

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  at::set_num_threads(1);
  const char* const asked = std::getenv("AMP_REGRESS_VECTOR_TARGET");
  const std::string target = asked != nullptr ? asked : amp_regress::vector_targets().front();
  amp_regress::use_vector_target(target);
  benchmark::AddCustomContext("vector_target", target);
  amp_regress::add_benchmarks();
  benchmark::RunSpecifiedBenchmarks();
}
