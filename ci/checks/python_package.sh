# shellcheck shell=bash
# The Python package, installed as a user would: with PyTorch's wheel and the system's compiler.

check_python_package() {
  set_up_system_packages
  set_up_wheel
  install_by_both_routes "$DEPS/wheel/bin/python" "$OUT/python_package"
}

# install_by_both_routes PYTHON_WITH_TORCH FOLDER
install_by_both_routes() {
  local python=$1 folder=$2
  rm -rf "$folder"
  mkdir -p "$folder/tmp"
  cd "$folder" || return
  unset AMP_REGRESS_BUILD PYTHONPATH
  # Both routes unpack the source under this folder, so the second can reuse objects of the first.
  export TMPDIR=$folder/tmp CCACHE_BASEDIR=$folder/tmp CCACHE_NOHASHDIR=1 SKBUILD_BUILD_DIR=build
  CMAKE_BUILD_PARALLEL_LEVEL=$(job_count)
  export CMAKE_BUILD_PARALLEL_LEVEL

  clean_environment "$python" builder build scikit-build-core
  # By way of the source distribution, which shows that it is complete.
  builder/bin/python -m build --no-isolation --outdir dist "$ROOT"
  rm -rf builder
  clean_environment "$python" from_wheel dist/*.whl pytest
  use_installed_package from_wheel --all

  clean_environment "$python" from_git scikit-build-core pytest
  from_git/bin/pip install --no-build-isolation "git+file://$ROOT"
  use_installed_package from_git --filter 'conv_overflow/*'
}

# clean_environment PYTHON_WITH_TORCH FOLDER PACKAGE...: borrows PyTorch, which takes gigabytes.
clean_environment() {
  local packages='import sysconfig; print(sysconfig.get_path("platlib"))'
  "$1" -m venv "$2"
  "$1" -c "$packages" >"$("$2/bin/python" -c "$packages")/borrowed.pth"
  "$2/bin/pip" install --quiet "${@:3}"
}

# use_installed_package ENVIRONMENT SELECTION...
use_installed_package() {
  # Away from the checkout's conftest.py, which would put its sources first.
  cp "$ROOT"/tests/python/test_{emulate_*,fix_ect,fix_micro_sam}.py "$1"
  cp -r "$ROOT/tests/captures" .
  OMP_NUM_THREADS=1 "$1/bin/python" -m pytest --quiet --noconftest --rootdir "$1" "$1"/test_*.py
  "$1/bin/amp_regress" "${@:2}"
}
