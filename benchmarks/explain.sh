#!/usr/bin/env bash
# How long `explain` takes, beside the cell's own run. Takes cell names, or has three of its own.
set -euo pipefail
program=${AMP_REGRESS_PROGRAM:-$(dirname "${BASH_SOURCE[0]}")/../amp_regress}
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

(($#)) || set -- efficientnet_nan_grads/emu_a100/fp16/none/dynamic \
  ect_loss_nan/emu_a100/fp16/none/static ect_loss_nan/emu_a100/bf16/none/dynamic

seconds() { sed -nE "s/^ \"$1\": ([0-9.]+).*/\1/p" "$out/explain.json"; }

"$program" --version >/dev/null
printf '%6s %7s %7s\n' run located all
for cell in "$@"; do
  run=$({ TIMEFORMAT=%R && time "$program" run "$cell" >/dev/null; } 2>&1)
  "$program" explain "$cell" --out "$out" >/dev/null 2>&1
  printf '%6.1f %7.1f %7.1f  %s\n' "$run" "$(seconds seconds_to_locate)" "$(seconds seconds)" "$cell"
done
