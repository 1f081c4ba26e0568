# report.html's own files go into the library, so that the program needs nothing beside it.
set(page "${CMAKE_CURRENT_LIST_DIR}/page")
set(scripts elements.js model.js plot.js detail.js matrix.js overview.js main.js)
list(TRANSFORM scripts PREPEND "${page}/")
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/page_sources.cpp")
add_custom_command(OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DOUTPUT=${embedded}" "-Dhtml=${page}/page.html"
    "-Dstyle=${page}/style.css" "-Dscript=${scripts}" -P "${CMAKE_CURRENT_LIST_DIR}/embed.cmake"
  DEPENDS "${CMAKE_CURRENT_LIST_DIR}/embed.cmake" "${page}/page.html" "${page}/style.css" ${scripts}
  VERBATIM)
target_sources(amp_regress_report PRIVATE "${embedded}")
