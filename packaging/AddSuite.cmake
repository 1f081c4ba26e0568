# amp_regress_add_suite(NAME SOURCES FILE... [LIBRARIES TARGET...] [GOLDEN FOLDER] [NO_TESTS])
#
# Makes the program NAME, which is amp_regress with the scenarios of SOURCES in place of its own, and
# NAME_tests, which runs their cells as GoogleTest tests. The goldens are in GOLDEN, by default
# golden/ beside the calling CMakeLists.txt.
function(amp_regress_add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 suite NO_TESTS GOLDEN "SOURCES;LIBRARIES")
  if(NOT suite_SOURCES OR suite_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: amp_regress_add_suite(NAME SOURCES FILE... [LIBRARIES TARGET...] \
[GOLDEN FOLDER] [NO_TESTS])")
  endif()
  if(NOT suite_GOLDEN)
    set(suite_GOLDEN golden)
  endif()
  cmake_path(ABSOLUTE_PATH suite_GOLDEN NORMALIZE)
  get_property(mains GLOBAL PROPERTY AMP_REGRESS_MAIN_FOLDER)
  set(definitions "AMP_REGRESS_PROGRAM=\"${name}\"" "AMP_REGRESS_GOLDEN_FOLDER=\"${suite_GOLDEN}\"")

  # Objects, since a linker would drop from a library the scenarios that nothing refers to.
  add_library(${name}_scenarios OBJECT ${suite_SOURCES})
  target_link_libraries(${name}_scenarios PUBLIC amp_regress::amp_regress ${suite_LIBRARIES})
  target_compile_options(${name}_scenarios PRIVATE -Wno-missing-field-initializers)

  add_executable(${name} "${mains}/main.cpp")
  target_link_libraries(${name} PRIVATE ${name}_scenarios)
  target_compile_definitions(${name} PRIVATE ${definitions})
  if(suite_NO_TESTS)
    return()
  endif()

  if(NOT TARGET GTest::gtest)
    find_package(GTest QUIET)
  endif()
  if(NOT TARGET GTest::gtest)
    message(FATAL_ERROR "${name}_tests needs GoogleTest. Install it, or pass NO_TESTS.")
  endif()
  add_executable(${name}_tests "${mains}/gtest_main.cpp")
  target_link_libraries(${name}_tests PRIVATE ${name}_scenarios GTest::gtest)
  target_compile_definitions(${name}_tests PRIVATE ${definitions})
  include(GoogleTest)
  gtest_discover_tests(${name}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120)
endfunction()
