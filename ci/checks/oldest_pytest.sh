# shellcheck shell=bash
# The plugin is loaded into every pytest run of an environment, so it must not break an old one.

check_oldest_pytest() {
  local extras=$DEPS/oldest_pytest
  prepare_build
  add_python_extension
  build_targets amp_regress amp_regress_python
  "$PYTHON" -m pip install --quiet --upgrade --target "$extras" \
    --requirement "$REQUIREMENTS/oldest_pytest.txt"
  AMP_REGRESS_BUILD=$BUILD_DIR PYTHONPATH=$extras OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
    "$PYTHON" -m pytest --quiet "$ROOT/tests/python/plugin/test_pytest_plugin.py" -k 'not xdist'
}
