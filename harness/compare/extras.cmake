# Every value of every traced op passes through these loops.
set_source_files_properties(compare/sketch_scan.cpp PROPERTIES COMPILE_OPTIONS -O3)
