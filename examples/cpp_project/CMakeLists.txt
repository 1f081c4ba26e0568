cmake_minimum_required(VERSION 3.25)
project(my_project LANGUAGES CXX)
enable_testing()

find_package(amp_regress REQUIRED)

# The programs my_suite and my_suite_tests.
amp_regress_add_suite(my_suite SOURCES scenarios/variance_overflow.cpp)

add_executable(training_loop training_loop.cpp)
target_link_libraries(training_loop PRIVATE amp_regress::amp_regress)
