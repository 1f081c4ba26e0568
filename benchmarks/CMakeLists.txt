add_executable(benchmarks benchmarks.cpp side_by_side.cpp)
target_link_libraries(benchmarks PRIVATE amp_regress_models benchmark::benchmark)
reuse_torch_header(benchmarks)
