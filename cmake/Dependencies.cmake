# The libraries that the project uses, as imported targets, so that their headers count as system
# headers. Works with conda-forge's packages and with Debian 12's.

find_package(Threads REQUIRED)
find_package(LibTorch 2.10 REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_path(AMP_REGRESS_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# PyTorch's wheel ships the fmt that its headers were written for, without a library.
set(torch_header_folders ATen c10 caffe2 torch)
get_target_property(fmt_include_dir fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
add_library(amp_regress::fmt INTERFACE IMPORTED)
if(EXISTS "${LibTorch_INCLUDE_DIR}/fmt" AND NOT LibTorch_INCLUDE_DIR IN_LIST fmt_include_dir)
  list(APPEND torch_header_folders fmt)
  target_compile_definitions(amp_regress::fmt INTERFACE FMT_HEADER_ONLY=1)
else()
  target_link_libraries(amp_regress::fmt INTERFACE fmt::fmt)
endif()

# Two prefixes may each hold a LibTorch and a GoogleTest, and then no order of their include folders
# is right. A folder of links to the chosen LibTorch's own headers goes ahead of both.
set(torch_headers "${PROJECT_BINARY_DIR}/libtorch_include")
file(REMOVE_RECURSE "${torch_headers}")
file(MAKE_DIRECTORY "${torch_headers}")
foreach(folder IN LISTS torch_header_folders)
  file(CREATE_LINK "${LibTorch_INCLUDE_DIR}/${folder}" "${torch_headers}/${folder}" SYMBOLIC)
endforeach()
include_directories(BEFORE SYSTEM "${torch_headers}")

add_library(amp_regress::torch INTERFACE IMPORTED)
target_include_directories(amp_regress::torch INTERFACE
  "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
# What else LibTorch bundles (pybind11, sleef) is a last resort.
target_compile_options(amp_regress::torch INTERFACE "-idirafter${LibTorch_INCLUDE_DIR}")
# Nothing calls torch_cuda by name: loading it registers its kernels, so it must not be dropped.
target_link_libraries(amp_regress::torch INTERFACE
  -Wl,--push-state,--no-as-needed ${LibTorch_LIBRARIES} -Wl,--pop-state
  amp_regress::fmt Threads::Threads)
target_link_options(amp_regress::torch INTERFACE
  # First in the search path, and ahead of LD_LIBRARY_PATH, so that no other LibTorch is loaded.
  "LINKER:-rpath,${LibTorch_LIBRARY_DIR}" LINKER:--disable-new-dtags
  # A CUDA build refers to the driver's library, which the building machine may lack.
  LINKER:--allow-shlib-undefined)

add_library(amp_regress::hwy INTERFACE IMPORTED)
target_link_libraries(amp_regress::hwy INTERFACE hwy::hwy)

add_library(amp_regress::xxhash INTERFACE IMPORTED)
target_include_directories(amp_regress::xxhash INTERFACE "${AMP_REGRESS_XXHASH_INCLUDE_DIR}")
target_compile_definitions(amp_regress::xxhash INTERFACE XXH_INLINE_ALL)

option(BUILD_TESTING "Build the tests and benchmarks" ON)
if(BUILD_TESTING)
  find_package(GTest CONFIG REQUIRED)
  find_package(benchmark CONFIG REQUIRED)
  find_package(rapidcheck CONFIG REQUIRED)
  add_library(amp_regress::rapidcheck INTERFACE IMPORTED)
  target_link_libraries(amp_regress::rapidcheck INTERFACE rapidcheck)
endif()
