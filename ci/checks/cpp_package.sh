# shellcheck shell=bash

# Builds the archive from a git URL, deletes that checkout, and runs the installed program.
check_cpp_package() {
  local work=$DEPS/cpp-package
  set_up_toolchain
  rm -rf "$work"
  mkdir -p "$work/prefix" "$work/elsewhere"
  git clone --quiet "file://$ROOT" "$work/checkout"
  configure_build "$work/checkout/build" -S "$work/checkout" -DBUILD_TESTING=OFF
  build_targets all
  in_toolchain cpack --config "$BUILD_DIR/CPackConfig.cmake" -B "$work"
  rm -rf "$work/checkout"
  tar -xzf "$work"/amp_regress-*.tar.gz --strip-components 1 -C "$work/prefix"
  (cd "$work/elsewhere" && "$work/prefix/bin/amp_regress" --all)
}
