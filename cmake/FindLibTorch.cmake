# Finds LibTorch under AMP_REGRESS_TORCH, or else on CMAKE_PREFIX_PATH and in the system's prefixes.
# Each may be a LibTorch folder, a conda prefix or a Python environment.
#
# PyTorch's own TorchConfig.cmake demands a CUDA toolkit for any CUDA build, although this project
# includes no CUDA header.
#
# Sets LibTorch_VERSION, LibTorch_INCLUDE_DIR, LibTorch_LIBRARY_DIR and LibTorch_LIBRARIES.

set(AMP_REGRESS_TORCH "" CACHE PATH "A LibTorch folder, conda prefix or Python environment")

function(_libtorch_locate)
  foreach(prefix IN LISTS ARGN)
    file(GLOB packages "${prefix}/lib*/python3*/*-packages/torch")
    foreach(root IN ITEMS "${prefix}" "${prefix}/libtorch" "${prefix}/torch" ${packages})
      set(library "${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}torch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX}")
      if(EXISTS "${library}" AND EXISTS "${root}/include/ATen/ATen.h")
        set(LibTorch_INCLUDE_DIR "${root}/include" PARENT_SCOPE)
        set(LibTorch_LIBRARY_DIR "${root}/lib" PARENT_SCOPE)
        return()
      endif()
    endforeach()
  endforeach()
endfunction()

function(_libtorch_read_version)
  # The second place is that of older releases, which deserve an error that names their version.
  foreach(header IN ITEMS torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(EXISTS "${LibTorch_INCLUDE_DIR}/${header}")
      file(STRINGS "${LibTorch_INCLUDE_DIR}/${header}" parts
        REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
      list(TRANSFORM parts REPLACE "^.* " "")
      list(JOIN parts "." version)
      set(LibTorch_VERSION "${version}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

if(AMP_REGRESS_TORCH)
  _libtorch_locate("${AMP_REGRESS_TORCH}")
else()
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST _libtorch_prefixes)
  _libtorch_locate(${CMAKE_PREFIX_PATH} ${_libtorch_prefixes} ${CMAKE_SYSTEM_PREFIX_PATH})
endif()

set(LibTorch_LIBRARIES "")
if(LibTorch_INCLUDE_DIR)
  _libtorch_read_version()
  foreach(name IN ITEMS torch torch_cuda torch_cpu c10)
    set(library "${LibTorch_LIBRARY_DIR}/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
    if(EXISTS "${library}")
      list(APPEND LibTorch_LIBRARIES "${library}")
    endif()
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_LIBRARY_DIR LibTorch_VERSION
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "amp_regress needs LibTorch ${LibTorch_FIND_VERSION} or later. \
Set AMP_REGRESS_TORCH (the launcher's --torch) to a LibTorch folder, conda prefix or Python \
environment that has it.")
