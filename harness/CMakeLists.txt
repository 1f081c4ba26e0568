# Each part uses only the parts above it.

add_subdirectory(arithmetic)

add_library(amp_regress_io STATIC
  io/digest.cpp io/files.cpp io/json_reader.cpp io/json_writer.cpp io/names.cpp io/safetensors.cpp)
target_link_libraries(amp_regress_io
  PUBLIC amp_regress_options amp_regress::fmt nlohmann_json::nlohmann_json
  PRIVATE amp_regress::xxhash)

add_library(amp_regress_trace STATIC
  trace/cell_name.cpp trace/checkpoint_file.cpp
  trace/comparison.cpp trace/golden.cpp trace/op_trace.cpp trace/outcome.cpp
  trace/tolerance.cpp trace/trace.cpp trace/trace_file.cpp trace/verdict.cpp)
target_link_libraries(amp_regress_trace PUBLIC amp_regress_io amp_regress_arithmetic)

add_library(amp_regress_report STATIC
  report/console.cpp report/folder_diff.cpp report/output_folder.cpp report/progress.cpp)
target_link_libraries(amp_regress_report PUBLIC amp_regress_trace)

add_library(amp_regress_device STATIC
  device/attention.cpp device/autocast.cpp device/autocast_policy.cpp device/convolution_ops.cpp
  device/cuda_driver.cpp device/device_scope.cpp device/emulation.cpp device/gpu.cpp
  device/installation.cpp device/matrix_ops.cpp device/op_call.cpp device/op_hook.cpp
  device/op_table.cpp device/rounding_variant.cpp device/widened_ops.cpp)
target_link_libraries(amp_regress_device PUBLIC amp_regress_trace amp_regress::torch ${CMAKE_DL_LIBS})
# Every target that includes LibTorch reuses this one, by way of reuse_torch_header().
target_precompile_headers(amp_regress_device PRIVATE
  <ATen/ATen.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h> <torch/nn/module.h>
  <torch/csrc/autograd/custom_function.h> <fmt/format.h> <fmt/ranges.h> <filesystem>)

function(reuse_torch_header target)
  target_precompile_headers(${target} REUSE_FROM amp_regress_device)
endfunction()

add_library(amp_regress_training STATIC
  training/checkpoint.cpp training/grad_scaler.cpp training/gradient_checkpoint.cpp
  training/gradient_record.cpp training/guards.cpp training/loss_scaling.cpp
  training/op_recorder.cpp training/optimizer.cpp training/random.cpp training/state.cpp
  training/trainer.cpp)
target_link_libraries(amp_regress_training PUBLIC amp_regress_device)
reuse_torch_header(amp_regress_training)

add_library(amp_regress_suite STATIC
  suite/cell_training.cpp suite/cells.cpp suite/job.cpp suite/run_job.cpp suite/scenario.cpp
  suite/selection.cpp suite/suite_run.cpp suite/worker.cpp suite/worker_pool.cpp
  suite/worker_process.cpp)
target_link_libraries(amp_regress_suite PUBLIC amp_regress_training amp_regress_report)
reuse_torch_header(amp_regress_suite)

add_library(amp_regress_cli STATIC
  cli/accept_command.cpp cli/calibrate_command.cpp cli/check_command.cpp cli/cli.cpp
  cli/commands.cpp cli/options.cpp cli/run_command.cpp)
target_link_libraries(amp_regress_cli PUBLIC amp_regress_suite PRIVATE CLI11::CLI11)
set_source_files_properties(cli/cli.cpp PROPERTIES
  COMPILE_DEFINITIONS "AMP_REGRESS_VERSION=\"${PROJECT_VERSION}\"")
reuse_torch_header(amp_regress_cli)
