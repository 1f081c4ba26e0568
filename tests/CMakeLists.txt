add_subdirectory(arithmetic)

file(GLOB trace_test_files CONFIGURE_DEPENDS trace/*_test.cpp report/*_test.cpp)
add_executable(trace_tests ${trace_test_files})
target_link_libraries(trace_tests PRIVATE amp_regress_report GTest::gmock GTest::gtest_main)
gtest_discover_tests(trace_tests DISCOVERY_MODE PRE_TEST)

file(GLOB torch_test_files CONFIGURE_DEPENDS
  gpu/*_test.cpp emulation/*_test.cpp training/*_test.cpp diagnosis/*_test.cpp
  kernel_checks/*_test.cpp suite/*_test.cpp)
add_executable(torch_tests ${torch_test_files})
target_link_libraries(torch_tests
  PRIVATE amp_regress_suite amp_regress_models GTest::gmock GTest::gtest_main)
target_compile_definitions(torch_tests
  PRIVATE "AMP_REGRESS_FORMATS=\"${CMAKE_CURRENT_SOURCE_DIR}/formats\"")
reuse_torch_header(torch_tests)
compile_in_batches(torch_tests 8)
gtest_discover_tests(torch_tests
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

add_executable(explain_cell_tests diagnosis/failing_cells.cpp catalogue/guards.cpp)
target_link_libraries(explain_cell_tests PRIVATE amp_regress_scenarios GTest::gtest)
reuse_torch_header(explain_cell_tests)
gtest_discover_tests(explain_cell_tests
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

# The programs that the Python tests drive.
file(GLOB fixture_scenarios CONFIGURE_DEPENDS fixtures/*scenarios.cpp)
add_executable(fixture_suite fixtures/main.cpp ${fixture_scenarios})
target_link_libraries(fixture_suite PRIVATE amp_regress_cli amp_regress_models)
reuse_torch_header(fixture_suite)

# The scenario of the guide to adding one, as the page has it.
set(guide "${PROJECT_SOURCE_DIR}/docs/how-to/add_a_scenario.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${guide}")
file(READ "${guide}" text)
string(REGEX MATCH "```cpp\n([^`]*)```" text "${text}")
file(CONFIGURE OUTPUT guide_scenario.cpp CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(guide_suite fixtures/main.cpp "${CMAKE_CURRENT_BINARY_DIR}/guide_scenario.cpp")
target_include_directories(guide_suite PRIVATE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(guide_suite PRIVATE amp_regress_cli)
reuse_torch_header(guide_suite)

add_executable(record_cases reference/record_cases.cpp)
target_link_libraries(record_cases PRIVATE amp_regress_models)
reuse_torch_header(record_cases)

add_library(stub_driver SHARED fixtures/stub_driver.cpp)
target_link_libraries(stub_driver PRIVATE amp_regress_options)
set_target_properties(stub_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stub_driver")

add_library(die_while_writing MODULE fixtures/die_while_writing.cpp)
target_link_libraries(die_while_writing PRIVATE amp_regress_options)
set_target_properties(die_while_writing PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# tests/package builds the example against the installed package. This target is for clang-tidy.
file(GLOB_RECURSE example_files ../examples/cpp_project/*.cpp)
add_library(cpp_example OBJECT EXCLUDE_FROM_ALL ${example_files})
target_link_libraries(cpp_example PRIVATE amp_regress::amp_regress amp_regress_options)

# Without libFuzzer these are only compiled, which keeps them from rotting.
option(AMP_REGRESS_FUZZ "Link the fuzzers with libFuzzer, which needs Clang" OFF)
foreach(fuzzer capture_fuzzer stored_files_fuzzer)
  if(AMP_REGRESS_FUZZ)
    add_executable(${fuzzer} fuzz/${fuzzer}.cpp)
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${fuzzer} OBJECT fuzz/${fuzzer}.cpp)
  endif()
  target_link_libraries(${fuzzer} PRIVATE amp_regress_report)
endforeach()
target_compile_definitions(stored_files_fuzzer PRIVATE
  "AMP_REGRESS_SAMPLE_RUN=\"${CMAKE_CURRENT_SOURCE_DIR}/formats/v1/command_golden\"")

# A program written against the released headers. It only has to compile and link.
add_executable(released_headers release/public_headers.cpp)
target_include_directories(released_headers PRIVATE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(released_headers PRIVATE amp_regress_suite)
reuse_torch_header(released_headers)
