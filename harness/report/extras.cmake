# report.html's own files go into the library, so that the program needs nothing beside it.
file(GLOB page_files CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/page/*")
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/page_sources.cpp")
add_custom_command(OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DOUTPUT=${embedded}" -P "${CMAKE_CURRENT_LIST_DIR}/embed.cmake"
  DEPENDS "${CMAKE_CURRENT_LIST_DIR}/embed.cmake" ${page_files}
  VERBATIM)
target_sources(amp_regress_report PRIVATE "${embedded}")
# An edit of the page then compiles only this.
set_source_files_properties("${embedded}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
