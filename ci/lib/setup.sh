# shellcheck shell=bash
# shellcheck disable=SC2034  # The variables set here are read by other files.
# What a script can ask to have installed, by whichever route this checkout uses.

# Sets ROUTE to conda or wheel.
choose_route() {
  ROUTE=${AMP_REGRESS_SETUP:-}
  # The route is remembered, so that a cron job with a shorter PATH does not start a second set-up.
  if [[ -z $ROUTE && -s $DEPS/route ]]; then ROUTE=$(<"$DEPS/route"); fi
  case $ROUTE in
    conda | wheel) ;;
    "") if find_conda >/dev/null; then ROUTE=conda; else ROUTE=wheel; fi ;;
    *) die "AMP_REGRESS_SETUP must be conda or wheel, not '$ROUTE'" ;;
  esac
}

# Installs the compiler, the libraries and, unless TORCH is set, LibTorch. Sets:
#   TOOLCHAIN_PATH     a PATH with cmake, ctest and ninja
#   TOOLCHAIN_OPTIONS  the CMake options that select the toolchain
#   TOOLCHAIN_STAMP    a file that is rewritten when the toolchain is
#   DEFAULT_TORCH      where LibTorch is
set_up_toolchain() {
  choose_route
  "set_up_${ROUTE}_toolchain"
  file_holds "$DEPS/route" "$ROUTE" || { mkdir -p "$DEPS" && echo "$ROUTE" >"$DEPS/route"; }
}

# Sets PYTHON to an interpreter with pytest, PyTorch and the tests' other dependencies.
set_up_python() {
  local description="the Python tests' dependencies"
  choose_route
  if [[ $ROUTE == conda ]]; then
    conda_environment "$DEPS/conda-test" "$description" "$(conda_specs "$REQUIREMENTS/test.yml")"
    PYTHON=$DEPS/conda-test/bin/python
  else
    # These go beside the build's PyTorch, since a second copy would take gigabytes.
    set_up_system_packages
    set_up_wheel
    provision "$DEPS/wheel/.test-recipe" "$(read_list "$REQUIREMENTS/test.txt")" \
      pip_install "$DEPS/wheel" "$description" "$REQUIREMENTS/test.txt"
    PYTHON=$DEPS/wheel/bin/python
  fi
  local prefix=${PYTHON%/bin/python}
  provision "$prefix/.from-pip-recipe" "$(read_list "$REQUIREMENTS/test_from_pip.txt")" \
    pip_install "$prefix" "torchao and Triton" "$REQUIREMENTS/test_from_pip.txt"
}

# Adds MkDocs and Griffe to the tests' Python.
set_up_docs_tools() {
  set_up_python
  local prefix=${PYTHON%/bin/python}
  provision "$prefix/.docs-recipe" "$(read_list "$REQUIREMENTS/docs.txt")" \
    pip_install "$prefix" "the documentation's tools" "$REQUIREMENTS/docs.txt"
}

# Sets LINTERS to a folder with clang-format, clang-tidy, ruff, mypy, shellcheck, lint-imports and python.
set_up_linters() {
  choose_route
  local prefix=$DEPS/$ROUTE-lint
  if [[ $ROUTE == conda ]]; then
    conda_environment "$prefix" "the linters" "$(conda_specs "$REQUIREMENTS/lint.yml")"
  else
    set_up_system_packages
    venv_environment "$prefix" "the linters" "$REQUIREMENTS/lint.txt"
  fi
  provision "$prefix/.layers-recipe" "$(read_list "$REQUIREMENTS/layers.txt")" \
    pip_install "$prefix" "import-linter" "$REQUIREMENTS/layers.txt"
  LINTERS=$prefix/bin
}
