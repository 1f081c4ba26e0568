# What the wheel holds besides the Python sources, under amp_regress/:
#
#   lib/                the core, which uses no LibTorch, and the CUDA modules
#   layers/RELEASE/     the rest, built for one release of PyTorch: a library, the extension, the program
#   source/             what it takes to build one more layer
#   share/amp_regress/golden
#   share/licenses/     those of the libraries that are compiled in

set(AMP_REGRESS_LAYERS "" CACHE STRING
  "Folders named after releases of PyTorch, each with its include/ and lib/. By default, the installed one")
set(AMP_REGRESS_LICENSES "" CACHE PATH "A folder of other projects' licences, for a wheel that is published")

set(staged "${PROJECT_BINARY_DIR}/wheel")
set(layer_builder "${PROJECT_SOURCE_DIR}/python/amp_regress/_installation/layer_build.py")
include(LayerSource)
stage_layer_source("${staged}/source")

add_library(amp_regress_core SHARED)
foreach(part IN ITEMS arithmetic io trace compare report)
  target_sources(amp_regress_core PRIVATE $<TARGET_OBJECTS:amp_regress_${part}>)
endforeach()
target_link_libraries(amp_regress_core PRIVATE amp_regress_report Threads::Threads)
target_link_options(amp_regress_core PRIVATE LINKER:--no-undefined LINKER:--enable-new-dtags
  "LINKER:--version-script=${staged}/source/exports.map")
if(hwy_is_unpacked)
  install(IMPORTED_RUNTIME_ARTIFACTS hwy::hwy LIBRARY DESTINATION amp_regress/lib COMPONENT python)
  set_target_properties(amp_regress_core PROPERTIES INSTALL_RPATH "$ORIGIN")
else()
  set_target_properties(amp_regress_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

add_custom_target(amp_regress_wheel)
add_dependencies(amp_regress_wheel amp_regress_core amp_regress_sandbox)

# Compiling is a step of its own, so that it need not wait for the core. It uses every CPU itself, and
# USES_TERMINAL runs one such step at a time.
function(add_layer release torch_root)
  set(objects "${staged}/objects/${release}")
  set(layer "${staged}/layers/${release}")
  set(options --source "${staged}/source" --torch "${torch_root}" --compiler "${CMAKE_CXX_COMPILER}"
    --objects "${objects}")
  add_custom_command(OUTPUT "${objects}/compiled"
    COMMAND "${AMP_REGRESS_PYTHON}" "${layer_builder}" compile ${options}
    COMMAND "${CMAKE_COMMAND}" -E touch "${objects}/compiled"
    DEPENDS "${staged}/source/recipe.json"
    COMMENT "Compiling the layer for PyTorch ${release}" USES_TERMINAL VERBATIM)
  add_custom_target(compile_layer_${release} DEPENDS "${objects}/compiled")
  add_custom_command(OUTPUT "${layer}/bin/amp_regress"
    COMMAND "${AMP_REGRESS_PYTHON}" "${layer_builder}" link ${options}
      --core $<TARGET_FILE:amp_regress_core> --layer "${layer}"
    DEPENDS "${objects}/compiled" amp_regress_core "${layer_builder}"
    COMMENT "Linking the layer for PyTorch ${release}" VERBATIM)
  add_custom_target(layer_${release} DEPENDS "${layer}/bin/amp_regress")
  add_dependencies(layer_${release} compile_layer_${release})
  add_dependencies(amp_regress_wheel layer_${release})
  install(DIRECTORY "${layer}" DESTINATION amp_regress/layers USE_SOURCE_PERMISSIONS COMPONENT python)
endfunction()

foreach(folder IN LISTS AMP_REGRESS_LAYERS)
  cmake_path(GET folder FILENAME release)
  add_layer(${release} "${folder}")
endforeach()
if(PyTorch_ROOT AND NOT AMP_REGRESS_LAYERS)
  string(REGEX REPLACE "\\+.*" "" release "${PyTorch_VERSION}")
  add_layer(${release} "${PyTorch_ROOT}")
endif()

install(TARGETS amp_regress_core LIBRARY DESTINATION amp_regress/lib COMPONENT python)
install(TARGETS amp_regress_sandbox LIBRARY DESTINATION amp_regress COMPONENT python)
install(DIRECTORY "${staged}/source" DESTINATION amp_regress COMPONENT python)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/golden"
  DESTINATION amp_regress/share/amp_regress COMPONENT python)
if(AMP_REGRESS_LICENSES)
  install(DIRECTORY "${AMP_REGRESS_LICENSES}/" DESTINATION amp_regress/share/licenses COMPONENT python)
endif()
