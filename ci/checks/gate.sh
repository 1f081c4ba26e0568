# shellcheck shell=bash

# How many sound runs get a fault or a finding, with twelve pretrained models among them.
check_sound_runs() {
  prepare_build
  add_python_extension
  build_targets amp_regress_python
  AMP_REGRESS_BUILD=$BUILD_DIR PYTHONPATH=$ROOT/python OMP_NUM_THREADS=1 \
    "$PYTHON" "$ROOT/benchmarks/gate_errors/sound_runs.py" | tee "$OUT/sound_runs.txt"
}

# How many planted bugs amp.check catches, and how many sound runs it fails.
check_gate_errors() {
  prepare_build
  add_python_extension
  build_targets amp_regress_python
  "$PYTHON" -m pip install --quiet --upgrade --no-deps --target "$DEPS/breadth" \
    --requirement "$REQUIREMENTS/breadth.txt"
  AMP_REGRESS_BUILD=$BUILD_DIR PYTHONPATH=$ROOT/python:$ROOT:$DEPS/breadth OMP_NUM_THREADS=1 \
    "$PYTHON" "$ROOT/benchmarks/gate_errors/measure.py" | tee "$OUT/gate_errors.txt"
}
