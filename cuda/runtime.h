// What both modules need of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

namespace amp_regress::cuda {

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

using DeviceMemory = std::unique_ptr<void, cudaError_t (*)(void*)>;

inline DeviceMemory allocate(std::size_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) check(cudaMalloc(&memory, bytes), "cudaMalloc");
  return {memory, cudaFree};
}

inline DeviceMemory upload(const void* host, std::size_t bytes) {
  DeviceMemory memory = allocate(bytes);
  check(cudaMemcpy(memory.get(), host, bytes, cudaMemcpyHostToDevice), "cudaMemcpy to the GPU");
  return memory;
}

/// Waits for the default stream, so a kernel's fault shows here.
inline void download(void* host, const DeviceMemory& memory, std::size_t bytes) {
  check(cudaMemcpy(host, memory.get(), bytes, cudaMemcpyDeviceToHost), "cudaMemcpy from the GPU");
}

/// No exception leaves a module.
template <typename Work>
const char* error_of(void (*run)(const Work&), const Work& work) {
  thread_local std::string message;
  try {
    check(cudaSetDevice(work.device), "cudaSetDevice");
    run(work);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace amp_regress::cuda
