# shellcheck shell=bash
# The Python package, installed as a user would, and used away from the checkout.
# shellcheck source=ci/lib/manylinux.sh
source "$ROOT/ci/lib/manylinux.sh"

# The released wheel, with no compiler, under every release of PyTorch.
check_python_package() {
  local releases release
  mapfile -t releases < <(read_list "$REQUIREMENTS/releases.txt")
  set_up_python
  build_manylinux_wheel "$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_python_version())')" \
    "$OUT/python_package" "${releases[@]}"
  enter_clean_folder
  local -x CXX=none

  # The tests' own PyTorch, which on the conda route is conda's, and a CPU build.
  "$PYTHON" -m venv --system-site-packages borrowed
  borrowed/bin/python -m pip install --quiet "$WHEEL"
  use_installed_package borrowed
  compgen -G 'borrowed/lib/python*/site-packages/amp_regress/share/licenses/pytorch/LICENSE' >/dev/null ||
    die "the wheel has no licences"

  for release in "${releases[@]}"; do
    "$PYTHON" -m venv --clear clean
    clean/bin/pip install --quiet --no-cache-dir "torch==$release" "$WHEEL"
    use_installed_package clean
  done
  clean/bin/pip install --quiet --no-cache-dir --requirement "$REQUIREMENTS/newest.txt"
  test_installed_package clean
}

# From a git URL with the system's compiler, and then the layer for a release that it was not built for.
check_python_source() {
  local releases
  mapfile -t releases < <(read_list "$REQUIREMENTS/releases.txt")
  enter_clean_folder
  python3 -m venv from_git
  from_git/bin/pip install --quiet --no-cache-dir "torch==${releases[0]}"
  time from_git/bin/pip install --no-cache-dir "git+file://$ROOT"
  CXX=none use_installed_package from_git

  from_git/bin/pip install --quiet --no-cache-dir --upgrade torch
  time from_git/bin/torchrun --standalone --nproc-per-node 2 --no-python \
    from_git/bin/python -c 'import amp_regress'
  CXX=none use_installed_package from_git
}

enter_clean_folder() {
  CLEAN_FOLDER=$(mktemp -d)
  trap 'rm -rf "$CLEAN_FOLDER"' EXIT
  cd "$CLEAN_FOLDER" || return
  unset AMP_REGRESS_BUILD PYTHONPATH
  export AMP_REGRESS_CACHE=$CLEAN_FOLDER/cache
}

# use_installed_package ENVIRONMENT
use_installed_package() {
  local status=0
  "$1/bin/amp_regress" --version
  "$1/bin/amp_regress" --all
  cp "$ROOT/examples/scripts/train.py" .
  rm -rf answer
  "$1/bin/amp_regress" python --explain --out answer train.py || status=$?
  ((status == 1)) || die "train.py overflows, but amp_regress python exited with $status"
  "$1/bin/python" -c 'import json, sys
answer = json.load(open("answer/explain.json"))
sys.exit(not ("q @ k" in answer["first_fault"]["code"] and answer["fixes"]))' ||
    die "amp_regress python did not find the overflow in train.py and a fix for it"
}

# test_installed_package ENVIRONMENT: copies of the tests find no sources or build beside them.
test_installed_package() {
  cp -r "$ROOT"/{README.md,docs,examples,tests} .
  OMP_NUM_THREADS=1 "$1/bin/python" -m pytest --quiet --numprocesses "$(job_count)" --dist loadfile \
    tests/python/{emulation/test_emulate_*.py,script} -k 'not through_the_program' # That is a checkout's.
}
