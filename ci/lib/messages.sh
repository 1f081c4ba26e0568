# shellcheck shell=bash
# Talking to the user. Standard output belongs to the program that is launched.

say() {
  printf 'amp_regress: %s\n' "$*" >&2
}

# Exits with 2, because 1 tells the caller that a cell failed.
die() {
  say "$@"
  exit 2
}

# die_with_log LOG MESSAGE
die_with_log() {
  tail -n 200 "$1" >&2
  die "$2; the whole log is $1"
}

# run_logged LOG MESSAGE COMMAND...: runs quietly, and on failure dies with the output and MESSAGE.
run_logged() {
  local log=$1 message=$2
  shift 2
  "$@" </dev/null >>"$log" 2>&1 || die_with_log "$log" "$message"
}

has_program() {
  command -v "$1" >/dev/null
}
