# cmake -DOUTPUT=FILE -Dhtml=FILES -Dstyle=FILES -Dscript=FILES -P embed.cmake
# Defines the constants of page_sources.h, each as its files one after the other.
set(code "#include \"harness/report/page_sources.h\"\n")
foreach(part IN ITEMS html style script)
  string(APPEND code "const std::string_view amp_regress::page_${part} =")
  foreach(file IN LISTS ${part})
    file(READ "${file}" text)
    string(APPEND code " R\"embedded(${text})embedded\"")
  endforeach()
  string(APPEND code ";\n")
endforeach()
file(WRITE "${OUTPUT}" "${code}")
