# shellcheck shell=bash
# Which build of LibTorch suits this machine's GPUs and driver.

# Sets OLDEST_GPU (compute capability, 75 for 7.5) and DRIVER (major version), or fails.
query_gpus() {
  local listing line capability
  has_program nvidia-smi || return 1
  listing=$(timeout 30 nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader \
    </dev/null 2>/dev/null) || return 1
  OLDEST_GPU=
  while read -r line; do
    [[ $line =~ ^([0-9]+)\.([0-9]),\ *([0-9]+) ]] || continue
    capability=${BASH_REMATCH[1]}${BASH_REMATCH[2]}
    DRIVER=${BASH_REMATCH[3]}
    if [[ -z $OLDEST_GPU ]] || ((capability < OLDEST_GPU)); then OLDEST_GPU=$capability; fi
  done <<<"$listing"
  [[ -n $OLDEST_GPU ]]
}

# Sets CUDA to 13.0, 12.9 or none.
choose_cuda() {
  CUDA=${AMP_REGRESS_CUDA:-}
  case $CUDA in
    13.0 | 12.9 | none) return ;;
    "") ;;
    *) die "AMP_REGRESS_CUDA must be 13.0, 12.9 or none, not '$CUDA'" ;;
  esac

  # The last choice stands when no GPU answers, so that a cluster's login node and its GPU nodes
  # share one build. A CUDA build runs without a GPU.
  CUDA=none
  if [[ -s $DEPS/cuda ]]; then CUDA=$(<"$DEPS/cuda"); fi
  has_program nvidia-smi || return 0

  # nvidia-smi can take seconds, so it is asked again only when the kernel reports a change.
  local hardware
  hardware=$(grep -hE '^(NVRM|Model)' /proc/driver/nvidia/{version,gpus/*/information} \
    2>/dev/null || true)
  if file_holds "$DEPS/cuda.hardware" "$hardware" || ! query_gpus; then return; fi

  if ((OLDEST_GPU >= 75 && DRIVER >= 580)); then
    CUDA=13.0
  elif ((OLDEST_GPU >= 50 && DRIVER >= 525)); then
    CUDA=12.9
  else
    say "CUDA 12 needs compute capability 5.0 and driver 525 or later, so this GPU cannot be used"
    return
  fi
  mkdir -p "$DEPS"
  # A rename, because another launcher may be reading.
  printf '%s\n' "$CUDA" >"$DEPS/cuda.$$" && mv "$DEPS/cuda.$$" "$DEPS/cuda"
  printf '%s\n' "$hardware" >"$DEPS/cuda.hardware"
}
