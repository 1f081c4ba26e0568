# Stand-ins for what only a GPU can run, so that the host's side of it is tested everywhere.
function(add_stand_in name)
  add_library(stand_in_${name} MODULE ${name}.cpp)
  target_link_libraries(stand_in_${name} PRIVATE amp_regress_options ${ARGN})
  set_target_properties(stand_in_${name} PROPERTIES
    OUTPUT_NAME amp_regress_${name} LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stand_ins")
endfunction()

add_stand_in(dot_products amp_regress_arithmetic)
add_stand_in(cudnn_convolution amp_regress_arithmetic)
add_stand_in(cuda_hooks amp_regress::torch)
