#include "harness/cli/cli.h"

int main(int argc, char** argv) {
  return amp_regress::run_cli(argc, argv, {AMP_REGRESS_PROGRAM, AMP_REGRESS_GOLDEN_FOLDER});
}
