# shellcheck shell=bash
# What `amp_regress check` adds to a watched loop, in time and in memory.

check_script_cost() {
  prepare_build
  add_python_extension
  build_targets amp_regress_python
  AMP_REGRESS_BUILD=$BUILD_DIR PYTHONPATH=$ROOT/python OMP_NUM_THREADS=1 \
    "$PYTHON" "$ROOT/benchmarks/script_cost.py" | tee "$OUT/script_cost.txt"
}
