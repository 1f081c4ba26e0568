# shellcheck shell=bash
# How well `amp_regress diff` tells rounding from a bug, and what it costs.

run_diff_benchmark() {
  local report=$1
  shift
  prepare_build
  add_python_extension
  build_targets amp_regress amp_regress_python
  AMP_REGRESS_BUILD=$BUILD_DIR PYTHONPATH=$ROOT/python OMP_NUM_THREADS=1 "$PYTHON" "$@" |
    tee "$OUT/$report.txt"
}

# How many planted changes diff places at the right module, and how many equivalent pairs it fails.
check_diff_errors() {
  run_diff_benchmark diff_errors "$ROOT/benchmarks/diff_errors/count.py"
}

# What tracing adds to a LoRA step of SmolLM2-135M, the size of its golden, and the time of diff.
check_diff_cost() {
  run_diff_benchmark diff_cost "$ROOT/benchmarks/diff_cost.py"
}

# diff finds three reported regressions of Transformers, from the releases before and after each.
check_diff_regressions() {
  run_diff_benchmark diff_regressions "$ROOT/benchmarks/diff_regressions/measure.py" "$DEPS/releases"
}
