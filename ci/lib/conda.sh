# shellcheck shell=bash
# shellcheck disable=SC2034  # The variables set here are read by other files.
# Environments from conda-forge.

# Prints the package manager to use, or fails.
find_conda() {
  local candidate
  # `conda init` and its kin define a shell function and one of these variables, not always a PATH.
  for candidate in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    if type -P "$candidate"; then return; fi
  done
  return 1
}

# conda_specs FILE: an environment file's dependencies, one a line. The three managers agree on how
# to take packages as arguments, but not on how to take a file.
conda_specs() {
  read_list "$1" | sed -nE '/^dependencies:/,/^[^ -]/s/^ *- *//p'
}

# conda_environment PREFIX DESCRIPTION SPECS
conda_environment() {
  provision "$1/.recipe" "$3" create_conda_environment "$@"
}

create_conda_environment() {
  local prefix=$1 description=$2 manager specs
  mapfile -t specs <<<"$3"
  manager=$(find_conda) ||
    die "micromamba, mamba or conda is needed; AMP_REGRESS_SETUP=wheel does without them"
  say "installing $description with ${manager##*/} into $prefix"
  rm -rf "$prefix"
  run_logged "$SETUP_LOG" "could not install $description" \
    "$manager" create --yes --prefix "$prefix" --override-channels --channel conda-forge "${specs[@]}"
  if [[ $prefix == *" "* ]]; then escape_spaces_in_gcc_specs "$prefix"; fi
}

# conda's GCC has the prefix pasted into its linker command, where a space would split it.
escape_spaces_in_gcc_specs() {
  local prefix=$1 file text
  for file in "$prefix"/lib/gcc/*/*/specs; do
    [[ -f $file ]] || continue
    text=$(<"$file")
    rm "$file"
    printf '%s\n\n' "${text//"$prefix"/"${prefix// /\\ }"}" >"$file"
  done
}

set_up_conda_toolchain() {
  local specs variant=cpu
  specs=$(conda_specs "$ROOT/environment.yml")
  if [[ -z $TORCH ]]; then
    choose_cuda
    if [[ $CUDA != none ]]; then
      variant=cuda${CUDA/./}
      # conda-forge numbers a CUDA build 200 above the CPU build of the same recipe.
      specs=${specs/=cpu_mkl\*_1/=${variant}_mkl*_3}
      # The solver would ask the driver, and refuse a minor version that the driver does run.
      local -x CONDA_OVERRIDE_CUDA=$CUDA
    fi
  fi

  local prefix=$DEPS/conda-$variant
  conda_environment "$prefix" "LibTorch and the compiler" "$specs"
  TOOLCHAIN_PATH=$prefix/bin:$PATH
  TOOLCHAIN_STAMP=$prefix/.recipe
  TOOLCHAIN_OPTIONS=(
    "-DCMAKE_PREFIX_PATH=$prefix"
    "-DCMAKE_CXX_COMPILER=$prefix/bin/${HOSTTYPE}-conda-linux-gnu-g++"
  )
  DEFAULT_TORCH=$prefix
}
