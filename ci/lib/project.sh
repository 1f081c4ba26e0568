# shellcheck shell=bash
# The one file that the launcher and the CI scripts source, after `set -euo pipefail`.

ROOT=$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../..")
# Checkouts may share one by a link, and must then agree on its name.
DEPS=$(readlink -m "$ROOT/.deps")
REQUIREMENTS=$ROOT/ci/requirements

# shellcheck source=ci/lib/messages.sh
source "$ROOT/ci/lib/messages.sh"
# shellcheck source=ci/lib/provision.sh
source "$ROOT/ci/lib/provision.sh"
# shellcheck source=ci/lib/cuda.sh
source "$ROOT/ci/lib/cuda.sh"
# shellcheck source=ci/lib/conda.sh
source "$ROOT/ci/lib/conda.sh"
# shellcheck source=ci/lib/system_packages.sh
source "$ROOT/ci/lib/system_packages.sh"
# shellcheck source=ci/lib/wheel.sh
source "$ROOT/ci/lib/wheel.sh"
# shellcheck source=ci/lib/setup.sh
source "$ROOT/ci/lib/setup.sh"
# shellcheck source=ci/lib/torch_option.sh
source "$ROOT/ci/lib/torch_option.sh"
# shellcheck source=ci/lib/jobs.sh
source "$ROOT/ci/lib/jobs.sh"
# shellcheck source=ci/lib/build.sh
source "$ROOT/ci/lib/build.sh"
