#include "harness/emulation/emulation.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <functional>
#include <mutex>
#include <utility>

#include "harness/arithmetic/threads.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/autocast_policy.h"
#include "harness/emulation/op_table.h"
#include "harness/emulation/placement.h"
#include "harness/emulation/rules/cuda_rules.h"
#include "harness/emulation/tensor_memory.h"
#include "harness/io/input_error.h"

namespace amp_regress {
namespace {

thread_local Emulation* innermost = nullptr;

// at::parallel_for is inline, and would need the very OpenMP runtime that LibTorch was built with.
// An iterator over a tensor reaches the same threads from inside the library.
void run_on_torch_threads(int count, const std::function<void()>& work) {
  const PlainOps plain;
  const at::Tensor turns = at::empty({count}, at::kByte);
  at::TensorIteratorConfig().add_const_input(turns).build().for_each(
      [&](char** /*data*/, const std::int64_t* /*strides*/, std::int64_t rows,
          std::int64_t columns) {
        for (std::int64_t i = 0; i < rows * columns; ++i) work();
      },
      /*grain_size=*/1);
}

constexpr Threads torch_threads{.count = at::get_num_threads, .run = run_on_torch_threads};

// What LibTorch keeps per process and not per thread. It lasts while any emulation does.
class ProcessSettings {
 public:
  ProcessSettings() {
    // oneDNN picks its kernels by CPU model, so its bits differ between machines.
    at::globalContext().setUserEnabledMkldnn(false);
    lend_threads(&torch_threads);
  }
  ~ProcessSettings() {
    lend_threads(nullptr);
    at::globalContext().setUserEnabledMkldnn(onednn_was_enabled_);
  }
  ProcessSettings(const ProcessSettings&) = delete;
  ProcessSettings& operator=(const ProcessSettings&) = delete;

 private:
  bool onednn_was_enabled_ = at::globalContext().userEnabledMkldnn();
  TensorMemory tensor_memory_;
  torch::Library autocast_policy_ = register_cuda_autocast_policy();
  torch::Library fused_ops_ = register_fused_ops();
  torch::Library cuda_only_dtypes_ = register_cuda_only_dtypes();
};

std::shared_ptr<const void> share_process_settings() {
  static std::mutex mutex;
  static std::optional<ProcessSettings> settings;
  static int users = 0;
  const std::scoped_lock lock(mutex);
  if (!settings) settings.emplace();
  ++users;
  return {nullptr, [](const void*) {
            const std::scoped_lock release_lock(mutex);
            if (--users == 0) settings.reset();
          }};
}

const Profile& profile_named(std::string_view name) {
  if (const Profile* const profile = find_profile(name)) return *profile;
  std::string message = "cannot emulate \"" + std::string(name) + "\"; the choices are:";
  for (const Profile& profile : profiles()) message.append(" ").append(profile.name);
  throw InputError(message);
}

bool tf32_is_allowed(Operation operation) {
  const auto op =
      operation == Operation::matrix_product ? at::Float32Op::MATMUL : at::Float32Op::CONV;
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
         at::Float32Precision::TF32;
}

}  // namespace

Emulation::Emulation(const Profile& profile, int rounding_variant)
    : profile_(profile),
      rounding_variant_(rounding_variant),
      process_settings_(share_process_settings()),
      kernels_(run_by_cuda_rules),
      outer_(std::exchange(innermost, this)) {}

Emulation::Emulation(std::string_view gpu) : Emulation(profile_named(gpu)) {}

Emulation::~Emulation() {
  innermost = outer_;
  if (outer_ != nullptr) outer_->unemulated_ops_.merge(unemulated_ops_);
}

Emulation* Emulation::current() { return innermost; }

Arithmetic Emulation::arithmetic(Operation operation, at::ScalarType type) const {
  note_computing_on_gpu();
  if (operation == Operation::matrix_product && type == at::kHalf &&
      at::globalContext().allowFP16AccumulationCuBLAS()) {
    if (const auto in_fp16 = instruction_arithmetic(profile_, Format::fp16, Format::fp16)) {
      return *in_fp16;
    }
  }
  const bool as_tf32 = type == at::kFloat && tf32_is_allowed(operation);
  return arithmetic_for(profile_, operation, as_tf32 ? Format::tf32 : storage_of(type));
}

}  // namespace amp_regress
