add_library(amp_regress_arithmetic STATIC
  attention.cpp
  bf16_instructions.cpp
  calibration.cpp
  capture.cpp
  convolution.cpp
  convolution_layouts.cpp
  depthwise.cpp
  estimated_product.cpp
  format.cpp
  kernels/kernels.cpp
  kernels/scalar.cpp
  layout.cpp
  matmul.cpp
  operand.cpp
  product.cpp
  profile.cpp
  reference.cpp
  scans.cpp
  summary.cpp
  threads.cpp
  vector_target.cpp)

target_link_libraries(amp_regress_arithmetic
  PUBLIC amp_regress_options
  PRIVATE amp_regress::fmt amp_regress::hwy amp_regress::xxhash)

compile_in_batches(amp_regress_arithmetic)
# Highway includes the first two once for each vector target, and the third shares local names.
set_source_files_properties(kernels/kernels.cpp scans.cpp kernels/scalar.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

# Emulated runs spend their time here, so this is optimised in every kind of build.
target_compile_options(amp_regress_arithmetic PRIVATE -O2)

# Only three x86 targets differ in the code that they run: AVX-512, AVX2 and the baseline. Highway
# gives each later AVX-512 variant a lower bit than HWY_AVX3.
target_compile_definitions(amp_regress_arithmetic PRIVATE
  "HWY_DISABLED_TARGETS=((HWY_AVX3-1)|HWY_SSE4|HWY_SSSE3)")

# Their loops are plain C++, which only -O3 vectorises.
set_source_files_properties(attention.cpp scans.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-plt")
