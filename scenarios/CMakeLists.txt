# A new file here is a new scenario. They are objects, since a linker would drop them from a library.
file(GLOB scenario_files CONFIGURE_DEPENDS *.cpp)
add_library(amp_regress_scenarios OBJECT ${scenario_files})
target_link_libraries(amp_regress_scenarios PUBLIC amp_regress_suite amp_regress_models)
target_include_directories(amp_regress_scenarios PRIVATE "${PROJECT_SOURCE_DIR}/include")
reuse_torch_header(amp_regress_scenarios)

if(BUILD_TESTING)
  add_executable(describe_scenarios ../tests/catalogue/describe_scenarios.cpp)
  target_link_libraries(describe_scenarios PRIVATE amp_regress_scenarios)
  reuse_torch_header(describe_scenarios)
endif()
