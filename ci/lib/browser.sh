# shellcheck shell=bash
# The browser in which report.html is tested.

# Puts chromium and chromedriver on the PATH, from the distribution's packages.
set_up_browser() {
  if has_program chromium && has_program chromedriver; then return; fi
  if has_program apt-get && has_program dpkg-query; then
    # install_debian_packages reads the debian.txt of this folder.
    local REQUIREMENTS=$REQUIREMENTS/browser
    with_lock dependencies install_debian_packages
  else
    say "chromium or chromedriver is missing, so the tests of report.html will be skipped"
  fi
}
