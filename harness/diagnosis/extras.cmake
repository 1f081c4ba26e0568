# Every value of every watched op passes through these loops.
set_source_files_properties(diagnosis/value_scan.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
