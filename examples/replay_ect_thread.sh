#!/usr/bin/env bash
# The story of github.com/locuslab/ect/issues/12: a fixed loss scale fails, another one only puts
# the failure off, and a dynamic scaler finishes the run.
set -euo pipefail

amp_regress=${AMP_REGRESS:-$(dirname "${BASH_SOURCE[0]}")/../amp_regress}
cell=ect_loss_nan/emu_a100/fp16/none
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
checkpoint=$folder/tick30.safetensors

printf '\n== Train with a fixed scale of 1000, and save at tick 30.\n'
"$amp_regress" run $cell/static --steps 150 --save "$checkpoint"

printf '\n== Go on. The loss turns NaN.\n'
"$amp_regress" run $cell/static --resume "$checkpoint"

printf '\n== Go back to tick 30, and halve the scale. It fails again, a stage later.\n'
"$amp_regress" run $cell/static --resume "$checkpoint" --loss-scale 500

printf '\n== Go back once more, with a dynamic scaler. It overrides the fixed scale, and finishes.\n'
"$amp_regress" run $cell/dynamic --resume "$checkpoint" --loss-scale 500
