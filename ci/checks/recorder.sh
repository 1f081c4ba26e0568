# shellcheck shell=bash
# The Recorder's share of a ResNet-18 step, and its memory over 10,000 steps.

check_recorder_cost() {
  prepare_build
  add_python_extension
  build_targets amp_regress_python
  AMP_REGRESS_BUILD=$BUILD_DIR PYTHONPATH=$ROOT/python OMP_NUM_THREADS=1 \
    "$PYTHON" "$ROOT/benchmarks/recorder.py" | tee "$OUT/recorder_cost.txt"
}
