set_source_files_properties(compare/sketch_scan.cpp PROPERTIES COMPILE_OPTIONS -O2)
