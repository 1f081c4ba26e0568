# find_package(amp_regress) gives the target amp_regress::amp_regress, which brings LibTorch with it,
# and the function amp_regress_add_suite.

if(CMAKE_VERSION VERSION_LESS 3.25)
  set(amp_regress_FOUND FALSE)
  set(amp_regress_NOT_FOUND_MESSAGE "amp_regress needs CMake 3.25 or later.")
  return()
endif()
if(TARGET amp_regress::amp_regress)
  return()
endif()

function(_amp_regress_import prefix)
  file(STRINGS "${prefix}/share/amp_regress/libtorch.txt" built_with ENCODING UTF-8)
  list(POP_FRONT built_with version folder)
  # The project's own find_package(Torch) decides, if it came first.
  list(PREPEND CMAKE_PREFIX_PATH ${TORCH_INSTALL_PREFIX})
  list(APPEND CMAKE_PREFIX_PATH "${folder}")
  list(PREPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  find_package(LibTorch MODULE QUIET)
  if(NOT LibTorch_FOUND OR NOT LibTorch_VERSION VERSION_EQUAL version)
    set(found "none was found")
    if(LibTorch_FOUND)
      set(found "${LibTorch_LIBRARY_DIR} has ${LibTorch_VERSION}")
    endif()
    set(amp_regress_FOUND FALSE PARENT_SCOPE)
    set(amp_regress_NOT_FOUND_MESSAGE "This amp_regress was built for LibTorch ${version}, but \
${found}. Install it (libtorch=${version} from conda-forge, or pip install torch==${version}) and \
set AMP_REGRESS_TORCH to that environment, or build amp_regress against the LibTorch that you have." PARENT_SCOPE)
    return()
  endif()

  add_library(amp_regress::amp_regress SHARED IMPORTED)
  set_target_properties(amp_regress::amp_regress PROPERTIES
    IMPORTED_LOCATION "${prefix}/lib/libamp_regress.so" IMPORTED_SONAME libamp_regress.so)
  target_include_directories(amp_regress::amp_regress INTERFACE "${prefix}/include"
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_compile_features(amp_regress::amp_regress INTERFACE cxx_std_20)
  # A multiply and an add that the compiler fuses round once, which would change a golden's bits.
  target_compile_options(amp_regress::amp_regress INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
  # Nothing calls torch_cuda by name: loading it registers its kernels, so it must not be dropped.
  target_link_libraries(amp_regress::amp_regress INTERFACE
    -Wl,--push-state,--no-as-needed ${LibTorch_LIBRARIES} -Wl,--pop-state)
  target_link_options(amp_regress::amp_regress INTERFACE LINKER:--allow-shlib-undefined)
  set_property(GLOBAL PROPERTY AMP_REGRESS_MAIN_FOLDER "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
endfunction()

get_filename_component(_amp_regress_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
_amp_regress_import("${_amp_regress_prefix}")
unset(_amp_regress_prefix)
include("${CMAKE_CURRENT_LIST_DIR}/AddSuite.cmake")
