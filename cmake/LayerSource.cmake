# Gathers what python/amp_regress/_installation/layer_build.py needs, from the targets of the ordinary
# build: their files, the headers of the small libraries, and recipe.json, which says how to compile.

function(json_strings result)
  list(TRANSFORM ARGN REPLACE "\"" "\\\\\"")
  list(TRANSFORM ARGN REPLACE "^(.+)$" "\"\\1\"")
  list(JOIN ARGN ", " items)
  set(${result} "[${items}]" PARENT_SCOPE)
endfunction()

# add_unit(NAME OUTPUT [PLAIN] [FLAGS FLAG...] FILES FILE...): files that are compiled as one, with the
# precompiled header unless PLAIN.
function(add_unit name output)
  cmake_parse_arguments(PARSE_ARGV 2 unit PLAIN "" "FLAGS;FILES")
  set(text "")
  foreach(file IN LISTS unit_FILES)
    cmake_path(RELATIVE_PATH file BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
    string(APPEND text "#include \"${file}\"\n")
  endforeach()
  file(WRITE "${folder}/units/${name}.cpp" "${text}")
  json_strings(flags ${unit_FLAGS})
  set(precompiled true)
  if(unit_PLAIN)
    set(precompiled false)
  endif()
  set_property(GLOBAL APPEND PROPERTY layer_units "{\"name\": \"${name}\", \"output\": \"${output}\", \
\"flags\": ${flags}, \"precompiled\": ${precompiled}}")
endfunction()

# add_parts(OUTPUT PART...): one unit for the parts, and one for each file that has its own options.
function(add_parts output)
  set(together "")
  foreach(part IN LISTS ARGN)
    get_target_property(files amp_regress_${part} SOURCES)
    foreach(file IN LISTS files)
      get_property(flags SOURCE "${file}" TARGET_DIRECTORY amp_regress_${part} PROPERTY COMPILE_OPTIONS)
      get_property(is_plain SOURCE "${file}" TARGET_DIRECTORY amp_regress_${part}
        PROPERTY SKIP_PRECOMPILE_HEADERS)
      get_property(is_alone SOURCE "${file}" TARGET_DIRECTORY amp_regress_${part}
        PROPERTY SKIP_UNITY_BUILD_INCLUSION)
      cmake_path(GET file STEM name)
      if(is_plain)
        add_unit(${part}_${name} ${output} PLAIN FLAGS ${flags} FILES "${file}")
      elseif(flags OR is_alone)
        add_unit(${part}_${name} ${output} FLAGS ${flags} FILES "${file}")
      else()
        list(APPEND together "${file}")
      endif()
    endforeach()
  endforeach()
  list(JOIN ARGN _ name)
  add_unit(${name} ${output} FILES ${together})
endfunction()

function(copy_headers_of target header)
  get_target_property(hints ${target} INTERFACE_INCLUDE_DIRECTORIES)
  find_path(parent "${header}" HINTS ${hints} NO_CACHE REQUIRED)
  cmake_path(GET header PARENT_PATH name)
  file(COPY "${parent}/${name}" DESTINATION "${folder}/third_party")
endfunction()

function(stage_layer_source folder)
  # The recipe stays, since its date tells whether the layers are up to date.
  file(GLOB stale "${folder}/*")
  list(REMOVE_ITEM stale "${folder}/recipe.json")
  if(stale)
    file(REMOVE_RECURSE ${stale})
  endif()
  foreach(name IN ITEMS cuda harness include models python/binding scenarios)
    file(COPY "${PROJECT_SOURCE_DIR}/${name}/" DESTINATION "${folder}/${name}"
      FILES_MATCHING PATTERN *.h PATTERN *.cpp PATTERN sandbox EXCLUDE)
  endforeach()
  file(GLOB_RECURSE core_files "${folder}/harness/*.cpp")
  list(FILTER core_files INCLUDE REGEX "/source/harness/(arithmetic|io|trace|compare|report)/")
  file(REMOVE ${core_files})
  file(COPY "${PROJECT_SOURCE_DIR}/packaging/exports.map" DESTINATION "${folder}")
  copy_headers_of(nlohmann_json::nlohmann_json nlohmann/json.hpp)
  copy_headers_of(CLI11::CLI11 CLI/CLI.hpp)

  get_target_property(headers amp_regress_dispatch PRECOMPILE_HEADERS)
  list(TRANSFORM headers REPLACE "^(.+)$" "#include \\1\n")
  file(WRITE "${folder}/units/precompiled.h" ${headers})

  # The slowest come first, so that no CPU is left alone with one at the end.
  add_parts(library diagnosis)
  file(GLOB binding_files "${PROJECT_SOURCE_DIR}/python/binding/*.cpp")
  add_unit(binding extension FILES ${binding_files})
  add_parts(library emulation)
  add_parts(program scenarios)
  add_parts(program cli)
  add_parts(library suite)
  add_parts(library training)
  add_parts(library tracing)
  add_parts(library kernel_checks)
  add_parts(library gpu)
  add_parts(library dispatch)
  add_parts(program models)
  add_unit(main program PLAIN FILES "${PROJECT_SOURCE_DIR}/harness/cli/main.cpp"
    FLAGS "-DAMP_REGRESS_PROGRAM=\"amp_regress\"" "-DAMP_REGRESS_GOLDEN_FOLDER=\"golden\"")
  get_property(units GLOBAL PROPERTY layer_units)
  list(JOIN units ",\n  " units)

  get_target_property(options amp_regress_options INTERFACE_COMPILE_OPTIONS)
  list(FILTER options INCLUDE REGEX "^-f")
  json_strings(flags -std=c++20 -O1 -w -pthread ${options} -DFMT_HEADER_ONLY=1
    "-DAMP_REGRESS_VERSION=\"${PROJECT_VERSION}\"")

  file(GLOB_RECURSE files "${folder}/*")
  list(REMOVE_ITEM files "${folder}/recipe.json")
  set(digest "${flags}${units}")
  foreach(file IN LISTS files)
    file(SHA256 "${file}" part)
    string(SHA256 digest "${digest}${part}")
  endforeach()
  file(CONFIGURE OUTPUT "${folder}/recipe.json" @ONLY
    CONTENT "{\"digest\": \"@digest@\",\n \"flags\": @flags@,\n \"units\": [\n  @units@]}\n")
endfunction()
