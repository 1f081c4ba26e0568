# shellcheck shell=bash
# Configuring and building.

# in_toolchain COMMAND...: runs with the toolchain's cmake, ctest and ninja.
in_toolchain() {
  PATH=$TOOLCHAIN_PATH "$@"
}

# Sets up the toolchain, sets BUILD_DIR to the folder that goes with TORCH, and configures it.
prepare_build() {
  local folder=$ROOT/build
  if [[ -n $TORCH ]]; then folder=$ROOT/build-torch-$(sha256sum <<<"$TORCH" | cut -c 1-8); fi
  set_up_toolchain
  configure_build "$folder"
}

# configure_build FOLDER [CMAKE_OPTION...]: sets BUILD_DIR, and configures it when something changed.
configure_build() {
  BUILD_DIR=$1
  shift
  local werror=OFF
  if [[ ${AMP_REGRESS_WERROR:-0} != 0 ]]; then werror=ON; fi
  with_lock "${BUILD_DIR##*/}" configure_locked -S "$ROOT" -B "$BUILD_DIR" -G Ninja \
    "${TOOLCHAIN_OPTIONS[@]}" "-DAMP_REGRESS_TORCH=${TORCH:-$DEFAULT_TORCH}" \
    "-DAMP_REGRESS_WERROR=$werror" "$@"
}

configure_locked() {
  local stamp=$BUILD_DIR/.recipe log=$BUILD_DIR/configure.log recipe
  recipe=$(printf '%s\n' "$@" &&
    stat --dereference --format '%i %y' "$TOOLCHAIN_STAMP" ${TORCH:+"$TORCH/lib/libtorch_cpu.so"})
  if [[ -f $BUILD_DIR/build.ninja ]] && file_holds "$stamp" "$recipe"; then return; fi

  say "configuring $BUILD_DIR"
  mkdir -p "$BUILD_DIR"
  rm -f "$stamp" "$log"
  run_logged "$log" "CMake failed" in_toolchain cmake --fresh "$@"
  # A reinstalled library's headers keep their package's dates, so Ninja would not see them change.
  run_logged "$log" "could not clean $BUILD_DIR" in_toolchain ninja -C "$BUILD_DIR" -t clean
  printf '%s\n' "$recipe" >"$stamp"
}

# add_python_extension: adds the extension for the tests' Python to BUILD_DIR, where that Python has
# the build's LibTorch. It is no part of the recipe, since the launcher must do without Python.
add_python_extension() {
  set_up_python
  [[ -z $TORCH ]] || return 0
  with_lock "${BUILD_DIR##*/}" add_python_extension_locked
}

add_python_extension_locked() {
  if grep -qsxF "AMP_REGRESS_PYTHON:FILEPATH=$PYTHON" "$BUILD_DIR/CMakeCache.txt"; then return; fi
  run_logged "$BUILD_DIR/configure.log" "CMake failed" \
    in_toolchain cmake -S "$ROOT" -B "$BUILD_DIR" "-DAMP_REGRESS_PYTHON=$PYTHON"
}

# build_targets [TARGET...]: builds in BUILD_DIR, everything by default. Silent when up to date.
build_targets() {
  with_lock "${BUILD_DIR##*/}" build_locked "$@"
}

build_locked() {
  local log=$BUILD_DIR/build.log
  if ! NINJA_STATUS='[%f/%t] ' in_toolchain ninja -C "$BUILD_DIR" -j "$(job_count)" "$@" \
    </dev/null 2>&1 | tee "$log" | show_progress; then
    # The first errors are the ones that matter, and the progress lines would crowd them out.
    grep -vE '^\[[0-9]+/[0-9]+\] ' "$log" | sed -n 1,200p >&2 || true
    die "the build failed; the whole log is $log"
  fi
}

# Turns Ninja's output into one line that updates on a terminal, and a line per tenth elsewhere.
show_progress() {
  local line finished total tenth=-1 announced=false
  while true; do
    if IFS= read -r -t 3 line; then
      [[ $line =~ ^\[([0-9]+)/([0-9]+)\]\ (Building|Linking) ]] || continue
      finished=${BASH_REMATCH[1]} total=${BASH_REMATCH[2]}
      if [[ -t 2 ]] || ((10 * finished / total > tenth)); then print_progress " $finished/$total"; fi
      tenth=$((10 * finished / total))
    elif (($? <= 128)); then
      break
    elif ! $announced; then
      # The read timed out: Ninja says nothing until the first file is done.
      print_progress ""
    fi
    announced=true
  done
  if [[ -t 2 ]] && $announced; then echo >&2; fi
}

print_progress() {
  if [[ -t 2 ]]; then printf '\ramp_regress: building%s\e[K' "$1" >&2; else say "building$1"; fi
}
