# Asks AMP_REGRESS_PYTHON about its PyTorch, without the seconds that importing it would take.
#
# Sets PyTorch_VERSION (2.10.0+cu128), PyTorch_RELEASE (2.10.0) and PyTorch_ROOT, which holds its
# lib/ and include/: the package's own folder for a wheel, and the prefix for conda.

if(SKBUILD)
  set(AMP_REGRESS_PYTHON "${Python_EXECUTABLE}" CACHE FILEPATH "" FORCE)
endif()
set(AMP_REGRESS_PYTHON "" CACHE FILEPATH "The Python, with PyTorch, to build the extension for")
if(NOT AMP_REGRESS_PYTHON)
  return()
endif()

set(question [[
import importlib.util, pathlib, runpy
folder = pathlib.Path(importlib.util.find_spec("torch").origin).parent
print(runpy.run_path(str(folder / "version.py"))["__version__"])
print((folder / "lib/libtorch_cpu.so").resolve().parents[1], end="")
]])
# pip isolates a build by way of PYTHONPATH, so -E finds the environment that it installs into.
foreach(flag IN ITEMS -B -E)
  execute_process(COMMAND "${AMP_REGRESS_PYTHON}" ${flag} -c "${question}"
    OUTPUT_VARIABLE answer RESULT_VARIABLE failed ERROR_QUIET)
  if(NOT failed)
    break()
  endif()
endforeach()
if(failed)
  message(FATAL_ERROR "${AMP_REGRESS_PYTHON} cannot find PyTorch. amp_regress is compiled against \
the PyTorch that it will run with: install that first, then pass --no-build-isolation to pip, or \
--no-isolation to build.")
endif()
string(REPLACE "\n" ";" answer "${answer}")
list(POP_FRONT answer PyTorch_VERSION PyTorch_ROOT)
string(REGEX MATCH "^[0-9]+\\.[0-9]+\\.[0-9]+" PyTorch_RELEASE "${PyTorch_VERSION}")

if(SKBUILD)
  set(AMP_REGRESS_TORCH "${PyTorch_ROOT}" CACHE PATH "" FORCE)
  # A conda environment may hold some of the small libraries too.
  list(APPEND CMAKE_PREFIX_PATH "${PyTorch_ROOT}")
endif()
