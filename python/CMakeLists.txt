# The extension amp_regress._core. It is built for AMP_REGRESS_PYTHON, and not at all without one.
# A wheel has one for each release of PyTorch, which cmake/Wheel.cmake builds.
if(SKBUILD OR NOT AMP_REGRESS_PYTHON)
  return()
endif()

set(Python_EXECUTABLE "${AMP_REGRESS_PYTHON}")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT PyTorch_RELEASE VERSION_EQUAL LibTorch_VERSION)
  message(FATAL_ERROR "${AMP_REGRESS_PYTHON} has PyTorch ${PyTorch_VERSION}, but this build uses \
LibTorch ${LibTorch_VERSION}; the extension needs them to be the same.")
endif()

# Tensors cross through PyTorch's own casters, so this has to be the pybind11 that PyTorch came with.
# Only that folder is linked, because the one above it may hold other versions of our libraries.
find_path(pybind11_parent pybind11/pybind11.h HINTS "${PyTorch_ROOT}/include" NO_CACHE REQUIRED)
set(pybind11_headers "${CMAKE_CURRENT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${pybind11_headers}")
file(CREATE_LINK "${pybind11_parent}/pybind11" "${pybind11_headers}/pybind11" SYMBOLIC)
find_library(torch_python torch_python
  PATHS "${PyTorch_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

# A new file here is a new submodule.
file(GLOB binding_files CONFIGURE_DEPENDS binding/*.cpp)
Python_add_library(amp_regress_python MODULE WITH_SOABI ${binding_files})
target_include_directories(amp_regress_python SYSTEM PRIVATE "${pybind11_headers}")
target_link_libraries(amp_regress_python PRIVATE amp_regress_suite amp_regress_tracing "${torch_python}")
# pybind11's types are hidden, and a visibility flag would rule out the precompiled header.
target_compile_options(amp_regress_python PRIVATE -Wno-attributes)
# Our copies of fmt and Highway must not stand in for those of another extension.
target_link_options(amp_regress_python PRIVATE LINKER:--exclude-libs,ALL)
reuse_torch_header(amp_regress_python)
add_dependencies(amp_regress_python amp_regress_sandbox)
compile_in_batches(amp_regress_python)
target_compile_definitions(amp_regress_python PRIVATE "AMP_REGRESS_VERSION=\"${PROJECT_VERSION}\"")

set(package "${CMAKE_CURRENT_BINARY_DIR}/amp_regress")
set_target_properties(amp_regress_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}" DEFINE_SYMBOL "")
file(CONFIGURE OUTPUT "${package}/built_for.txt" CONTENT "${PyTorch_VERSION}\n")
