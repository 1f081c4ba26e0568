# Each part is a library of all the sources in its folder, and uses only the parts above it.
function(add_part name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${name}/*.cpp")
  list(FILTER sources EXCLUDE REGEX "main\\.cpp$")
  add_library(amp_regress_${name} STATIC ${sources})
  target_link_libraries(amp_regress_${name} ${ARGN})
  compile_in_batches(amp_regress_${name})
  # What else a part needs, such as a file to embed.
  include("${CMAKE_CURRENT_SOURCE_DIR}/${name}/extras.cmake" OPTIONAL)
endfunction()

function(reuse_torch_header target)
  target_precompile_headers(${target} REUSE_FROM amp_regress_dispatch)
endfunction()

add_subdirectory(sandbox)
add_subdirectory(arithmetic)
add_part(io
  PUBLIC amp_regress_options amp_regress::fmt nlohmann_json::nlohmann_json
  PRIVATE amp_regress::xxhash)
add_part(trace PUBLIC amp_regress_io amp_regress_arithmetic)
add_part(compare PUBLIC amp_regress_trace)
add_part(report PUBLIC amp_regress_compare)

add_part(dispatch PUBLIC amp_regress_arithmetic amp_regress_io amp_regress::torch)
# Every target that includes LibTorch reuses this one, by way of reuse_torch_header().
target_precompile_headers(amp_regress_dispatch PRIVATE
  <ATen/ATen.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h> <torch/nn/module.h>
  <torch/csrc/autograd/custom_function.h> <fmt/format.h> <fmt/ranges.h> <filesystem>)

add_part(gpu PUBLIC amp_regress_trace amp_regress::torch ${CMAKE_DL_LIBS})
add_part(emulation PUBLIC amp_regress_gpu amp_regress_dispatch)
add_part(training PUBLIC amp_regress_emulation)
add_part(diagnosis PUBLIC amp_regress_training amp_regress_report)
add_part(tracing PUBLIC amp_regress_diagnosis)
add_part(kernel_checks PUBLIC amp_regress_training)
add_part(suite PUBLIC amp_regress_diagnosis amp_regress_kernel_checks amp_regress_report)
add_part(cli PUBLIC amp_regress_suite PRIVATE CLI11::CLI11)
foreach(part IN ITEMS gpu emulation training diagnosis tracing kernel_checks suite cli)
  reuse_torch_header(amp_regress_${part})
endforeach()
target_compile_definitions(amp_regress_cli PRIVATE "AMP_REGRESS_VERSION=\"${PROJECT_VERSION}\"")
