# The build environment. The launcher reads the dependencies, one a line, and swaps LibTorch's CPU
# build for a CUDA build on a machine with a GPU.
name: amp_regress
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Goldens are bit-exact, so whatever computes is pinned.
  - libtorch=2.10.0=cpu_mkl*_103
  - mkl=2025.3.1
  - sleef=3.9.0

  - gxx_linux-64=14
  - cmake>=3.25
  - ninja
  - ccache

  - cli11
  - fmt
  - libhwy
  - nlohmann_json
  - xxhash

  - benchmark
  - gmock
  - gtest
  - rapidcheck
