# Gathers the small libraries for a machine without a network:
#
#   cmake -DAMP_REGRESS_SOURCES=FOLDER -P cmake/DownloadSources.cmake
#
# Give the build on that machine the same option. What the folder already holds is kept.
cmake_minimum_required(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/Sources.cmake")

if(NOT AMP_REGRESS_SOURCES)
  message(FATAL_ERROR "Name the folder with -DAMP_REGRESS_SOURCES=FOLDER, ahead of -P.")
endif()
get_filename_component(folder "${AMP_REGRESS_SOURCES}" ABSOLUTE)
foreach(name IN LISTS pinned_sources)
  if(NOT IS_DIRECTORY "${folder}/${name}")
    file(DOWNLOAD "${${name}_url}" "${folder}/${name}.tar.gz"
      EXPECTED_HASH SHA256=${${name}_sha256} TLS_VERIFY ON)
  endif()
endforeach()
