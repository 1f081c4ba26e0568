# The library that is preloaded into every process of a checked command. It uses no other part.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(amp_regress_sandbox MODULE ${sources})
target_link_libraries(amp_regress_sandbox PRIVATE amp_regress_options ${CMAKE_DL_LIBS})
compile_in_batches(amp_regress_sandbox)

# The hook for dlopen has to end in a tail call, which needs -O2.
target_compile_options(amp_regress_sandbox PRIVATE -O2 -fvisibility=hidden)
# Before 2.33, glibc's headers would define stat and its kin inline, in place of our hooks.
target_compile_definitions(amp_regress_sandbox PRIVATE __NO_INLINE__)

# A preloaded library comes first in every lookup. If it loaded or exported a C++ runtime, that
# would stand in for the one that PyTorch needs.
target_link_options(amp_regress_sandbox PRIVATE
  -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL LINKER:--as-needed
  "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
file(CONFIGURE OUTPUT exports.map CONTENT "{ local: _Z*; };\n")

set_target_properties(amp_regress_sandbox PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python/amp_regress")
