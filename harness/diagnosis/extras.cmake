# Every tensor with a mask passes through its loop.
set_source_files_properties(diagnosis/observed/value_scan.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

# The shadow is compiled apart from the rest, which halves the wait after an edit to either.
if(AMP_REGRESS_BATCH_SIZE EQUAL 0)
  file(GLOB_RECURSE shadow_sources diagnosis/shadow/*.cpp)
  set_target_properties(amp_regress_diagnosis PROPERTIES UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP rest)
  set_source_files_properties(${shadow_sources} PROPERTIES UNITY_GROUP shadow)
endif()
