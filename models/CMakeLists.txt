file(GLOB model_files CONFIGURE_DEPENDS *.cpp)
add_library(amp_regress_models STATIC ${model_files})
target_link_libraries(amp_regress_models PUBLIC amp_regress_training)
reuse_torch_header(amp_regress_models)
