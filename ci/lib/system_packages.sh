# shellcheck shell=bash
# The compiler and the small libraries, from the distribution.

missing_debian_packages() {
  local wanted installed package
  mapfile -t wanted < <(read_list "$REQUIREMENTS/debian.txt")
  # dpkg-query fails when it has never heard of one of them, and still lists the others.
  # shellcheck disable=SC2016
  installed=$(dpkg-query --show --showformat '${db:Status-Status}:${Package} ' "${wanted[@]}" \
    2>/dev/null || true)
  for package in "${wanted[@]}"; do
    if [[ " $installed" != *" installed:$package "* ]]; then echo "$package"; fi
  done
}

install_debian_packages() {
  local missing as_root=() log=$DEPS/setup.log
  mapfile -t missing < <(missing_debian_packages)
  if ((${#missing[@]} == 0)); then return; fi

  if [[ $(id -u) != 0 ]]; then
    sudo -n true 2>/dev/null || die "some packages are missing. Run this, then try again:
  sudo apt-get update && sudo apt-get install ${missing[*]}"
    as_root=(sudo -n)
  fi
  say "installing ${missing[*]} with apt-get"
  : >"$log"
  # One unreachable source fails the update, and may not matter: the install decides.
  "${as_root[@]}" apt-get update </dev/null &>>"$log" || true
  run_logged "$log" "could not install the packages" \
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install --yes --no-install-recommends "${missing[@]}"
}

set_up_system_packages() {
  local program
  if has_program apt-get && has_program dpkg-query; then
    if [[ -n $(missing_debian_packages) ]]; then with_lock dependencies install_debian_packages; fi
    return
  fi
  # Other distributions name their packages differently. CMake reports a library that is missing.
  for program in "${CXX:-c++}" cmake ninja python3; do
    has_program "$program" || die "$program is missing. Install micromamba, mamba or conda," \
      "or else your distribution's equivalents of $REQUIREMENTS/debian.txt"
  done
}
