# shellcheck shell=bash
# shellcheck disable=SC2034  # The variables set here are read by other files.
# The --torch option.

TORCH=

# take_torch_option ARGUMENT...: sets TORCH to the folder that holds the requested LibTorch's lib/
# and include/, if one is requested, and ARGUMENTS to the other arguments.
take_torch_option() {
  ARGUMENTS=()
  while (($#)); do
    case $1 in
      --torch)
        locate_torch "${2:-}"
        shift
        ;;
      --torch=*) locate_torch "${1#*=}" ;;
      --)
        ARGUMENTS+=("$@")
        return
        ;;
      *) ARGUMENTS+=("$1") ;;
    esac
    shift
  done
}

# Looks where cmake/FindLibTorch.cmake does, so that a typo is caught before minutes of set-up.
locate_torch() {
  local path=$1 root
  [[ -n $path ]] || die "--torch needs a path"
  for root in "$path" "$path"/{libtorch,torch} "$path"/lib*/python3*/*-packages/torch; do
    if [[ -f $root/lib/libtorch_cpu.so && -f $root/include/ATen/ATen.h ]]; then
      TORCH=$(readlink -f -- "$root")
      return
    fi
  done
  die "no LibTorch in '$path': --torch takes a LibTorch folder, a conda prefix or a Python" \
    "environment with torch"
}
